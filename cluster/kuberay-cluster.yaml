# For KubeRay: `kubectl apply -f cluster/kuberay-cluster.yaml`. See docs/how-to/run-on-a-cluster.md.
# Change the images (built from cluster/) and the node selectors. The pods reach your buckets as the
# service account below. Off AWS, use the plain image, and remove the requests for EFA and huge pages.
# The workers keep their cache on the node's NVMe drives. The hostPath is where EKS mounts those as
# RAID 0, if the node group asks for that. A pod on a node without it does not start.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: ingest
  annotations:
    eks.amazonaws.com/role-arn: arn:aws:iam::000000000000:role/ingest # It may use your buckets.
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ingest
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token # KubeRay keeps it in a Secret of the cluster's name.
  enableInTreeAutoscaling: true
  autoscalerOptions:
    idleTimeoutSeconds: 600
  headGroupSpec:
    rayStartParams:
      num-cpus: "0" # No CPUs to offer, so it runs no work.
      object-store-memory: "17179869184"
    template:
      spec:
        serviceAccountName: ingest
        containers:
          - name: head
            image: ingest:0.2.0
            resources:
              limits: {cpu: "12", memory: 56Gi}
            volumeMounts:
              - {name: shared-memory, mountPath: /dev/shm}
        volumes:
          - name: shared-memory
            emptyDir: {medium: Memory, sizeLimit: 20Gi}
  workerGroupSpecs:
    - groupName: h100
      replicas: 1
      minReplicas: 1
      maxReplicas: 2
      labels:
        ray.io/accelerator-type: H100
      rayStartParams:
        object-store-memory: "137438953472"
      template:
        spec:
          serviceAccountName: ingest
          nodeSelector:
            nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: trainer
              image: ingest:0.2.0-efa # From cluster/Dockerfile.efa.
              resources:
                limits:
                  cpu: "176"
                  memory: 1600Gi
                  nvidia.com/gpu: "8"
                  vpc.amazonaws.com/efa: "32"
                  hugepages-2Mi: 5120Mi
              volumeMounts:
                - {name: shared-memory, mountPath: /dev/shm}
                - {name: nvme, subPath: ingest, mountPath: /root/.cache/ingest}
          volumes:
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 160Gi}
            - name: nvme
              hostPath: {path: /mnt/k8s-disks/0, type: Directory}
    - groupName: decode # These start only if the H100 nodes' spare cores do not keep up.
      replicas: 0
      minReplicas: 0
      maxReplicas: 16
      rayStartParams:
        object-store-memory: "34359738368"
      template:
        spec:
          serviceAccountName: ingest
          nodeSelector:
            node.kubernetes.io/instance-type: m6id.8xlarge # It has NVMe drives.
          containers:
            - name: decode
              image: ingest:0.2.0
              resources:
                limits: {cpu: "30", memory: 116Gi}
              volumeMounts:
                - {name: shared-memory, mountPath: /dev/shm}
                - {name: nvme, subPath: ingest, mountPath: /root/.cache/ingest}
          volumes:
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 40Gi}
            - name: nvme
              hostPath: {path: /mnt/k8s-disks/0, type: Directory}
