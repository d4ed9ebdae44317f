# An autoscaling cluster on AWS, with no GPU running until a job asks for one. It needs these in your account:
#   - The instance profile truetune-workers, whose role may read and write the bucket.
#   - The instance profile truetune-head, whose role may do the same, may start and end instances
#     (AmazonEC2FullAccess), and has iam:PassRole on the workers' role. The role that Ray makes by default lacks that.
#   - For EFA: a cluster placement group, and a security group that allows all traffic from itself and to itself,
#     and SSH from you.
#   - A public subnet for the head, and a private one with a NAT gateway for the workers, which get no public address.
# Change the image, the region and each value that ends in CHANGE-ME. Then:
#   ray up cluster/launcher.yaml
#   ray dashboard cluster/launcher.yaml   # forwards the port that `ray job submit` uses
cluster_name: truetune
max_workers: 8
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false
auth:
  ssh_user: ubuntu
docker:
  image: truetune:0.4.0
  container_name: truetune
  run_options: [--ulimit nofile=65536:65536, --ulimit memlock=-1]
  worker_run_options: [--gpus all, --device /dev/infiniband]

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: r6i.2xlarge
      # Ray's default is Ubuntu 18.04, whose driver is too old. This prints a current one, with Docker and EFA:
      #   aws ssm get-parameter --query Parameter.Value \
      #     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      ImageId: &image ami-CHANGE-ME
      IamInstanceProfile: {Name: truetune-head}
      SubnetIds: [subnet-public-CHANGE-ME]
      SecurityGroupIds: &groups [sg-CHANGE-ME]
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  gpus:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 192, GPU: 8}
    node_config:
      InstanceType: p5.48xlarge
      ImageId: *image
      IamInstanceProfile: {Name: truetune-workers}
      Placement: {GroupName: truetune-CHANGE-ME}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 500}}
      NetworkInterfaces:  # one for each of its 32 network cards, which carry 100 Gbit/s each
        - &card
          NetworkCardIndex: 0
          DeviceIndex: 0
          InterfaceType: efa
          SubnetId: subnet-private-CHANGE-ME
          Groups: *groups
        - {<<: *card, NetworkCardIndex: 1, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 2, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 3, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 4, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 5, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 6, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 7, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 8, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 9, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 10, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 11, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 12, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 13, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 14, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 15, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 16, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 17, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 18, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 19, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 20, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 21, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 22, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 23, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 24, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 25, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 26, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 27, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 28, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 29, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 30, DeviceIndex: 1, InterfaceType: efa-only}
        - {<<: *card, NetworkCardIndex: 31, DeviceIndex: 1, InterfaceType: efa-only}

setup_commands: []  # the image has it all
# Ray's default opens the dashboard, which runs any job that it is sent, on every interface.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --object-manager-port=8076
    --autoscaling-config=~/ray_bootstrap_config.yaml --dashboard-host=127.0.0.1
