# An autoscaling AWS cluster: a CPU head for the driver, and spot GPU workers.
# It passes Ray's schema check but has not been launched. docs/cluster.md lists what it needs first.
cluster_name: raymeta
max_workers: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: rayproject/ray:2.61.0-py314-gpu
  container_name: raymeta
  run_options: [--ulimit nofile=65536:65536, --env RAY_AUTH_MODE=token]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # no episodes here
    node_config:
      InstanceType: m6i.2xlarge
      IamInstanceProfile: {Name: raymeta-head}
      BlockDeviceMappings: &disk
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 256, VolumeType: gp3, Encrypted: true}}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g5.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      # Left alone, the launcher gives a role to the head only.
      IamInstanceProfile: {Name: raymeta-worker}
      BlockDeviceMappings: *disk

file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
  ~/raymeta/pyproject.toml: pyproject.toml

# Only the dependencies: each job brings the code.
setup_commands:
  - pip install uv && uv pip install --system --requirements ~/raymeta/pyproject.toml

# The dashboard runs any code that it is sent. Reach it through `ray dashboard cluster.yaml`.
head_start_ray_commands:
  - ray stop
  - >-
    RAY_enable_autoscaler_v2=1 ray start --head --port=6379 --object-manager-port=8076
    --autoscaling-config=~/ray_bootstrap_config.yaml --dashboard-host=127.0.0.1
    --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076 --disable-usage-stats
