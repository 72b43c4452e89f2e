"""`hvdtrain doctor`. Nothing here imports TensorFlow or Horovod until a child process has survived doing so."""
