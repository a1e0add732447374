# SSENM over three of the four sentiment tasks, held out on the fourth.
model: ssenm
algorithm: maml
tasks: [{corpus: fiqa/headlines}, {corpus: semeval/headlines}, {corpus: semeval/microblogs}]
validation: [{corpus: fiqa/posts}]
mixup_alpha: 0.2
inner: {lr: 1e-3, steps: 1, batch_size: 16}
outer: {lr: 3e-4, steps: 120, tasks_per_step: 2}
evaluation: {times: 2}
