# A start for financial sentiment from few labels. It needs the corpora in RAYMETA_DATA, and what
# it makes is for non-commercial use, as they are. It never reads Financial PhraseBank.
encoder: sentence-transformers/all-MiniLM-L6-v2
algorithm: r2d2
tasks:
  # Scores become three classes, with a narrow and a wide neutral band.
  - &narrow {name: headlines/narrow, corpus: semeval/headlines, weight: 4, head: sentiment,
             bins: [-0.15, 0.15], bin_labels: [negative, neutral, positive]}
  - {<<: *narrow, name: headlines/wide, bins: [-0.3, 0.3]}
  - {<<: *narrow, name: more-headlines/narrow, split: test, weight: 2}
  - {<<: *narrow, name: more-headlines/wide, split: test, weight: 2, bins: [-0.3, 0.3]}
  - {<<: *narrow, name: posts, corpus: fiqa/posts, weight: 3, bins: [-0.25, 0.25]}
  - {<<: *narrow, name: microblogs, corpus: semeval/microblogs, weight: 3, bins: [-0.2, 0.2]}
  - {<<: *narrow, name: more-microblogs, corpus: semeval/microblogs, split: test, weight: 2}
temperature: 1000  # so that the weights alone set the draws
inner: {steps: 1, batch_size: 16}
outer: {lr: 2.5e-4, steps: 300, tasks_per_step: 2}
