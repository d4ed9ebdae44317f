# For a cluster that has Truetune's dependencies. From the folder that holds cluster/:
#   ray job submit --runtime-env cluster/runtime-env.yaml -- python -m truetune train JOB
# Put no secret here: Ray shows a job's runtime env to anyone who can list its jobs.
working_dir: .
excludes: ["*.env"]  # files of passwords, such as mlflow.env, are not uploaded
py_modules: [platform/truetune]
env_vars:
  # How long `ray job stop` waits for the step to end and the checkpoint to be written. Ray's default is 3.
  RAY_JOB_STOP_WAIT_TIME_S: "600"
