# An autoscaling cluster on AWS, with no GPU running until a job asks for one.
# Change the image, the region and the instance profile. Then:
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

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}
    node_config:
      InstanceType: r6i.2xlarge
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200}}
  gpus:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 192, GPU: 8}
    node_config:
      InstanceType: p5.48xlarge
      IamInstanceProfile: {Name: truetune-workers}  # one that may read and write the bucket
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 500}}

setup_commands: []  # the image has it all
# Ray's default opens the dashboard, which runs any job that it is sent, on every interface.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; ray start --head --port=6379 --object-manager-port=8076
    --autoscaling-config=~/ray_bootstrap_config.yaml --dashboard-host=127.0.0.1
