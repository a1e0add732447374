# SSENM over FiQA's and SemEval-2017's headlines and posts, with one shared head. The corpora share
# most of their text, so whatever occurs in SemEval's test sets is dropped from all four.
model: ssenm
algorithm: maml
tasks:
  - {corpus: fiqa/headlines}
  - {corpus: fiqa/posts}
  - {corpus: semeval/headlines}
  - {corpus: semeval/microblogs}
exclude: [{corpus: semeval/headlines, split: test}, {corpus: semeval/microblogs, split: test}]
mixup_alpha: 0.2
inner: {lr: 1e-3, steps: 1, batch_size: 16}
outer: {lr: 3e-4, steps: 400, tasks_per_step: 2}
