# KubeRay makes a cluster for one job, and takes it away afterwards.
# Change the image, the bucket and MLflow's address. Then:
#   kubectl create secret generic truetune-storage --from-env-file=storage.env
#   kubectl create secret generic truetune-mlflow --from-env-file=mlflow-login.env
#   kubectl apply --filename cluster/rayjob.yaml
# storage.env sets AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, and AWS_REGION or AWS_ENDPOINT_URL.
# mlflow-login.env sets MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, which only the head needs.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: qwen3-8b-full
spec:
  # The pod of the workers may take minutes longer than the head's.
  entrypoint: >-
    python -m truetune train jobs/qwen3-8b-full.yaml
    output=s3://my-bucket/runs/qwen3-8b-full
    mlflow.tracking_uri=http://mlflow:5000
    cluster.wait_for_nodes=true
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "600"
  backoffLimit: 2  # a new cluster resumes from the newest checkpoint
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams:
        num-cpus: "0"
      template:
        spec:
          containers:
            - name: head
              image: truetune:0.4.0
              envFrom:
                - secretRef:
                    name: truetune-storage
                - secretRef:
                    name: truetune-mlflow
              resources:
                # The head merges a LoRA run, and has the base model and the result on its disk.
                requests: {cpu: "4", memory: 64Gi, ephemeral-storage: 100Gi}
                limits: {cpu: "4", memory: 64Gi}
    workerGroupSpecs:
      - groupName: gpus
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: truetune:0.4.0
                envFrom:
                  - secretRef:
                      name: truetune-storage
                resources:
                  # A checkpoint passes through the disk, at 12 bytes for each trained weight.
                  requests: {cpu: "64", memory: 512Gi, ephemeral-storage: 200Gi}
                  # For several nodes, also ask for the network's devices, such as vpc.amazonaws.com/efa: "32".
                  limits: {cpu: "64", memory: 512Gi, nvidia.com/gpu: "8"}
