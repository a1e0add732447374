# For `ray job submit --runtime-env`, from the repository's root. It ships this checkout, less what
# .gitignore names; the nodes bring raymeta's dependencies, as cluster.yaml arranges.
working_dir: .
excludes: [".env*", .git, /docs, /tests]
env_vars:
  HF_HUB_DISABLE_PROGRESS_BARS: "1"
