# For Ray's cluster launcher on AWS: `ray up cluster/ray-cluster.yaml`. See docs/how-to/run-on-a-cluster.md.
# Change the images, the region, the subnet, the security group, and the AMI, which needs Docker and
# the drivers of NVIDIA and of EFA. The group has to allow all traffic to and from itself.
# The instance profile ingest-worker has to reach your buckets, and the head's role needs
# iam:PassRole for it.
# The workers keep their cache on the instance's NVMe drives, which AWS's Deep Learning AMIs mount at
# /opt/dlami/nvme. With another AMI, mount them there. A worker without them does not start.
cluster_name: ingest
max_workers: 18
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a # One zone: decoded frames cross the network.
  use_internal_ips: true # A node with several interfaces gets no public address.
auth:
  ssh_user: ubuntu

docker:
  image: ingest:0.2.0 # Built from cluster/Dockerfile, under the name you pushed it as.
  container_name: ingest
  disable_shm_size_detection: true
  run_options: [--ulimit nofile=65536:65536]
  head_run_options: [--shm-size=20g]
  worker_run_options:
    - --shm-size=40g
    - &cache --volume=/opt/dlami/nvme/ingest:/root/.cache/ingest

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
      NetworkInterfaces: &network
        - &interface {DeviceIndex: 0, SubnetId: subnet-00000000, Groups: [sg-00000000]}
  h100:
    min_workers: 1
    max_workers: 2
    resources: {CPU: 192, GPU: 8, "accelerator_type:H100": 1, object_store_memory: 137438953472}
    labels: {ray.io/accelerator-type: H100}
    docker:
      worker_image: ingest:0.2.0-efa # From cluster/Dockerfile.efa.
      worker_run_options:
        [--shm-size=160g, --gpus=all, --device=/dev/infiniband, --ulimit memlock=-1, *cache]
    initialization_commands: &require_nvme # Docker would put the cache on the root volume instead.
      - mountpoint /opt/dlami/nvme
    node_config:
      InstanceType: p5.48xlarge
      ImageId: *ami
      IamInstanceProfile: {Name: ingest-worker}
      BlockDeviceMappings: *disk
      NetworkInterfaces: # EFA on each of the 32 network cards, for NCCL between nodes.
        - {<<: *interface, NetworkCardIndex: 0, InterfaceType: efa}
        - &efa {<<: *interface, NetworkCardIndex: 1, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *efa, NetworkCardIndex: 2}
        - {<<: *efa, NetworkCardIndex: 3}
        - {<<: *efa, NetworkCardIndex: 4}
        - {<<: *efa, NetworkCardIndex: 5}
        - {<<: *efa, NetworkCardIndex: 6}
        - {<<: *efa, NetworkCardIndex: 7}
        - {<<: *efa, NetworkCardIndex: 8}
        - {<<: *efa, NetworkCardIndex: 9}
        - {<<: *efa, NetworkCardIndex: 10}
        - {<<: *efa, NetworkCardIndex: 11}
        - {<<: *efa, NetworkCardIndex: 12}
        - {<<: *efa, NetworkCardIndex: 13}
        - {<<: *efa, NetworkCardIndex: 14}
        - {<<: *efa, NetworkCardIndex: 15}
        - {<<: *efa, NetworkCardIndex: 16}
        - {<<: *efa, NetworkCardIndex: 17}
        - {<<: *efa, NetworkCardIndex: 18}
        - {<<: *efa, NetworkCardIndex: 19}
        - {<<: *efa, NetworkCardIndex: 20}
        - {<<: *efa, NetworkCardIndex: 21}
        - {<<: *efa, NetworkCardIndex: 22}
        - {<<: *efa, NetworkCardIndex: 23}
        - {<<: *efa, NetworkCardIndex: 24}
        - {<<: *efa, NetworkCardIndex: 25}
        - {<<: *efa, NetworkCardIndex: 26}
        - {<<: *efa, NetworkCardIndex: 27}
        - {<<: *efa, NetworkCardIndex: 28}
        - {<<: *efa, NetworkCardIndex: 29}
        - {<<: *efa, NetworkCardIndex: 30}
        - {<<: *efa, NetworkCardIndex: 31}
  decode: # These start only if the H100 nodes' spare cores do not keep up.
    min_workers: 0
    max_workers: 16
    resources: {CPU: 32, object_store_memory: 34359738368}
    initialization_commands: *require_nvme
    node_config:
      InstanceType: m6id.8xlarge
      ImageId: *ami
      IamInstanceProfile: {Name: ingest-worker}
      BlockDeviceMappings: *disk
      NetworkInterfaces: *network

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
