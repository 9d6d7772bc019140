# kubectl apply -f launch/jobset.yaml
#
# Needs the JobSet controller. Set the image, the volume claim that holds the run file, the data and
# the run folder, and the number of nodes (parallelism, completions and ROPEWALK_PROCESSES).
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: ropewalk
spec:
  network:
    enableDNSHostnames: true
    publishNotReadyAddresses: true
  failurePolicy:
    maxRestarts: 20
    rules:
      - action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: nodes
      replicas: 1
      template:
        spec:
          completionMode: Indexed
          parallelism: 2
          completions: 2
          backoffLimit: 0  # one failure restarts them all, from the last checkpoint
          podFailurePolicy:
            rules:
              - action: FailJob  # a mistake or a divergence would only happen again
                onExitCodes: {operator: In, values: [1, 2]}
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 300  # for a step and a save
              containers:
                - name: ropewalk
                  image: ropewalk
                  workingDir: /shared
                  args: [train, run.yaml]
                  env:
                    - name: ROPEWALK_COORDINATOR
                      value: ropewalk-nodes-0-0.ropewalk:29500
                    - name: ROPEWALK_PROCESSES
                      value: "2"
                    - name: ROPEWALK_PROCESS
                      valueFrom:
                        fieldRef:
                          fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
                  resources:
                    limits: {nvidia.com/gpu: "8"}
                  volumeMounts:
                    - {name: shared, mountPath: /shared}
                    - {name: memory, mountPath: /dev/shm}  # for NCCL
              volumes:
                - name: shared
                  persistentVolumeClaim: {claimName: ropewalk}
                - name: memory
                  emptyDir: {medium: Memory}
