# Two pods of four GPUs each, under Kubeflow's MPI Operator: kubectl apply -f jobs/mpijob.yaml
# Name your image, and a claim that all pods can mount and that holds train.py. No cluster has run this yet.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: hvdtrain
spec:
  # One rank for each of a worker's GPUs.
  slotsPerWorker: 4
  launcherCreationPolicy: WaitForWorkersReady
  sshAuthMountPath: /home/trainer/.ssh
  runPolicy:
    cleanPodPolicy: Running
    # Each new launcher resumes from the run folder.
    backoffLimit: 10
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      restartPolicy: OnFailure
      template:
        spec:
          securityContext: &trainer
            runAsNonRoot: true
            runAsUser: 1000
            fsGroup: 1000
          # The time that the ranks have to save a checkpoint when the job is deleted or suspended.
          terminationGracePeriodSeconds: 120
          containers:
            - name: launcher
              image: &image example.com/hvdtrain:cuda
              workingDir: /work
              args: [run, --hostfile, /etc/mpi/hostfile, --run-dir, runs/a, train.py]
              # The ranks get the launcher's environment, so set the script's variables here.
              env:
                - name: OMPI_MCA_plm_rsh_agent
                  value: ssh -p 2222 -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o LogLevel=ERROR
              volumeMounts:
                - &work_mount {name: work, mountPath: /work}
          volumes:
            - &work {name: work, persistentVolumeClaim: {claimName: hvdtrain-work}}
    Worker:
      replicas: 2
      restartPolicy: OnFailure
      template:
        spec:
          securityContext: *trainer
          containers:
            - name: worker
              image: *image
              # The operator's key also serves as the host key. Its folder is writable by all, which StrictModes refuses.
              command: [/usr/sbin/sshd, -De, -p, "2222", -h, /home/trainer/.ssh/id_rsa]
              args: [-o, StrictModes=no, -o, UsePAM=no, -o, PidFile=none, -o, PasswordAuthentication=no]
              readinessProbe:
                tcpSocket: {port: 2222}
              resources:
                limits:
                  nvidia.com/gpu: 4
              volumeMounts:
                - *work_mount
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - *work
            # NCCL needs more than a container's 64 MB.
            - {name: shm, emptyDir: {medium: Memory, sizeLimit: 2Gi}}
