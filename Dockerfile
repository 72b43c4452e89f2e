# hvdtrain for CPUs, with Horovod built:
#   docker build -t hvdtrain .
#   docker run --shm-size 1g hvdtrain mnist -np 2
FROM python:3.11-slim-bookworm

RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ make libopenmpi-dev openmpi-bin openssh-client \
    && rm -rf /var/lib/apt/lists/*

COPY setup.cfg pyproject.toml README.md /src/
COPY hvdtrain /src/hvdtrain
RUN pip install --no-cache-dir /src && hvdtrain setup

ENV TF_ENABLE_ONEDNN_OPTS=1 OMPI_MCA_mpi_yield_when_idle=1
RUN useradd --create-home trainer
USER trainer
WORKDIR /home/trainer
ENTRYPOINT ["hvdtrain"]
