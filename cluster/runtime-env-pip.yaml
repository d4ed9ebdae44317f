# runtime-env.yaml for a cluster that has nothing but Ray, in the version below. Each node installs
# the rest from a package index, once.
working_dir: .
excludes: ["*.env"]  # files of passwords, such as mlflow.env, are not uploaded
py_modules: [platform/truetune]
env_vars:
  RAY_JOB_STOP_WAIT_TIME_S: "600"
config:
  setup_timeout_seconds: 1800  # torch with CUDA is several gigabytes
pip:
  - --constraint ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/constraints.txt
  - bitsandbytes==0.51.0
  - filelock==4.7.0
  - gguf==0.19.0
  - huggingface-hub==2.8.0
  - jinja2==3.1.6
  - jsonschema==4.26.0
  - liger-kernel==0.8.7
  - llguidance==1.9.1
  - math-verify==0.9.0
  - ml-dtypes==0.7.0
  - mlflow==3.18.2
  - num2words==0.5.14
  - numpy==2.4.6
  - openpyxl==3.1.5
  - peft==0.22.0
  - pillow==13.0.0
  - psutil==7.2.2
  - pyarrow==26.0.1
  - pydantic==2.14.4
  - ray[train,data,default]==2.61.0
  - referencing==0.37.0
  - regex==2026.12.23
  - requests==2.34.2
  - rich==15.0.0
  - ruamel.yaml==0.19.1
  - sacrebleu==2.6.0
  - safetensors==0.8.0
  - scikit-learn==1.9.1
  - starlette==1.11.2
  - tenacity==9.2.1
  - threadpoolctl==3.8.0
  - tokenizers==0.23.3
  - torch==2.13.0
  - transformers==5.27.1
  - typer==0.29.5
  - uvicorn==0.58.0
