# For Ray's cluster launcher on AWS: `ray up cluster/ray-cluster.yaml`. See docs/cluster.md.
# Change the image, the region, and the AMI, which needs Docker and NVIDIA's driver.
# The instance profile ingest-worker has to reach your buckets, and the head's role needs
# iam:PassRole for it.
cluster_name: ingest
max_workers: 18
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a # One zone: decoded frames cross the network.
auth:
  ssh_user: ubuntu

docker:
  image: ingest:0.1.0 # Built from cluster/Dockerfile, under the name you pushed it as.
  container_name: ingest
  disable_shm_size_detection: true
  run_options: [--ulimit nofile=65536:65536]
  head_run_options: [--shm-size=20g]
  worker_run_options: [--shm-size=40g]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0, object_store_memory: 17179869184} # No CPUs to offer, so it runs no work.
    node_config:
      InstanceType: m7i.4xlarge
      ImageId: &ami ami-00000000000000000
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300, VolumeType: gp3}
  h100:
    min_workers: 1
    max_workers: 2
    resources: {CPU: 192, GPU: 8, "accelerator_type:H100": 1, object_store_memory: 137438953472}
    labels: {ray.io/accelerator-type: H100}
    docker:
      worker_run_options: [--shm-size=160g, --gpus=all] # The image asks for no GPUs itself.
    node_config:
      InstanceType: p5.48xlarge
      ImageId: *ami
      IamInstanceProfile: {Name: ingest-worker}
      BlockDeviceMappings: *disk
  decode:
    min_workers: 1
    max_workers: 16
    resources: {CPU: 32, object_store_memory: 34359738368}
    node_config:
      InstanceType: m7i.8xlarge
      ImageId: *ami
      IamInstanceProfile: {Name: ingest-worker}
      BlockDeviceMappings: *disk

# Ray requires a token. Make one with `ray get-auth-token --generate`.
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
setup_commands: [] # The image has it all.
head_setup_commands: []
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml --disable-usage-stats
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
