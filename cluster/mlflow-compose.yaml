# An MLflow server with its runs in PostgreSQL and its models in a bucket.
#   docker compose --file cluster/mlflow-compose.yaml --env-file mlflow.env up --detach
# mlflow.env sets the variables below. Every request needs the user admin and MLFLOW_ADMIN_PASSWORD.
# It listens on loopback until MLFLOW_LISTEN is this machine's address on the cluster's private network.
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
        RUN pip install --no-cache-dir mlflow[auth]==3.18.2 psycopg2-binary boto3
    command:
      - mlflow
      - server
      - --app-name=basic-auth
      - --host=0.0.0.0  # inside its container; `ports` says who can reach it
      - --backend-store-uri=postgresql+psycopg2://mlflow@database/mlflow
      - --artifacts-destination=${MLFLOW_ARTIFACTS:?such as s3://my-bucket/mlflow}
      - --allowed-hosts=${MLFLOW_HOST:?the name by which the cluster and browsers reach this machine}:5000
      - --cors-allowed-origins=http://${MLFLOW_HOST}:5000
    environment:
      PGPASSWORD: ${POSTGRES_PASSWORD}
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_ADMIN_PASSWORD:?choose a password of 12 characters or more}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SECRET_KEY:?such as the output of openssl rand -hex 32}
      MLFLOW_DISABLE_TELEMETRY: "true"
      AWS_ACCESS_KEY_ID:
      AWS_SECRET_ACCESS_KEY:
      AWS_ENDPOINT_URL:
    ports: ["${MLFLOW_LISTEN:-127.0.0.1}:5000:5000"]
    working_dir: /users  # MLflow keeps its users in a file there
    volumes: ["users:/users"]
    depends_on:
      database: {condition: service_healthy}
    restart: unless-stopped
volumes:
  database:
  users:
