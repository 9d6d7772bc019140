# docker build -f launch/Dockerfile -t ropewalk .
# CUDA comes in Python packages, so the host needs only its driver. For TPUs: --build-arg EXTRA=tpu
FROM python:3.14-slim
ARG EXTRA=cuda
WORKDIR /opt/ropewalk
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY llm llm
COPY configs configs
COPY launch launch
RUN pip install --no-cache-dir -c constraints.txt ".[${EXTRA}]"
# In this form the process gets SIGTERM itself, and saves.
ENTRYPOINT ["ropewalk"]
