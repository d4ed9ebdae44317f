# GRPO on one GPU, with a vLLM server on another that samples for it. See docs/agents.md.
# The run folder is on a volume that both mount at /runs, since the server reads each step's adapter from there.
# Change the image, the storage class, the job and its model. Then:
#   kubectl create secret generic truetune-sampler --from-literal=key="$(openssl rand -hex 16)"
#   kubectl apply --filename cluster/rayjob-vllm.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: grpo
spec:
  entrypoint: >-
    python -m truetune train jobs/grpo.yaml
    output=/runs/grpo
    sampler.url=http://sampler:8000
    mlflow.tracking_uri=http://mlflow:5000
    cluster.gpus_per_worker=1
    cluster.wait_for_nodes=true
  runtimeEnvYAML: |
    env_vars:
      RAY_JOB_STOP_WAIT_TIME_S: "600"
  backoffLimit: 5  # the run doesn't start before the server answers
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          volumes:
            - {name: runs, persistentVolumeClaim: {claimName: truetune-runs}}
          containers:
            - name: head
              image: truetune:0.4.0
              env:
                - name: TRUETUNE_SAMPLER_API_KEY
                  valueFrom: {secretKeyRef: {name: truetune-sampler, key: key}}
              volumeMounts:
                - {name: runs, mountPath: /runs}
              resources:
                limits: {cpu: "16", memory: 64Gi, nvidia.com/gpu: "1"}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: truetune-runs
spec:
  storageClassName: my-shared-storage
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 100Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sampler
spec:
  selector:
    matchLabels: {app: sampler}
  template:
    metadata:
      labels: {app: sampler}
    spec:
      volumes:
        - {name: runs, persistentVolumeClaim: {claimName: truetune-runs}}
      containers:
        - name: vllm
          image: vllm/vllm-openai:v0.32.0
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --revision=12fd25f77366fa6b3b4b768ec3050bf629380bac
            - --enable-lora
            - --max-lora-rank=16
            - --logprobs-mode=processed_logprobs
          env:
            - {name: VLLM_ALLOW_RUNTIME_LORA_UPDATING, value: "True"}
            - {name: VLLM_NO_USAGE_STATS, value: "1"}
            - name: VLLM_API_KEY
              valueFrom: {secretKeyRef: {name: truetune-sampler, key: key}}
          volumeMounts:
            - {name: runs, mountPath: /runs, readOnly: true}
          resources:
            limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
---
apiVersion: v1
kind: Service
metadata:
  name: sampler
spec:
  selector: {app: sampler}
  ports:
    - port: 8000
