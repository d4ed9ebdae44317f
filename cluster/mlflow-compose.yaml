# An MLflow server with its runs in PostgreSQL and its models in a bucket.
#   docker compose --file cluster/mlflow-compose.yaml --env-file mlflow.env up --detach
# mlflow.env sets the variables below. MLflow asks for no password, so keep its port to a private network.
name: mlflow
services:
  database:
    image: postgres:17
    environment:
      POSTGRES_USER: mlflow
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?choose a password}
    healthcheck:
      test: [CMD, pg_isready, --host=127.0.0.1, --username=mlflow]
      interval: 5s
    volumes: ["database:/var/lib/postgresql/data"]
    restart: unless-stopped
  server:
    build:
      context: .
      dockerfile_inline: |
        FROM python:3.11-slim
        RUN pip install --no-cache-dir mlflow==3.18.2 psycopg2-binary boto3
    command:
      - mlflow
      - server
      - --host=0.0.0.0
      - --backend-store-uri=postgresql+psycopg2://mlflow@database/mlflow
      - --artifacts-destination=${MLFLOW_ARTIFACTS:?such as s3://my-bucket/mlflow}
      - --allowed-hosts=${MLFLOW_HOST:?the name by which the cluster and browsers reach this machine}:5000
      - --cors-allowed-origins=http://${MLFLOW_HOST}:5000
    environment:
      PGPASSWORD: ${POSTGRES_PASSWORD}
      MLFLOW_DISABLE_TELEMETRY: "true"
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_ENDPOINT_URL:
    ports: ["5000:5000"]
    depends_on:
      database: {condition: service_healthy}
    restart: unless-stopped
volumes:
  database:
