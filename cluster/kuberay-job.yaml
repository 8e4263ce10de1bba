# Trains on the cluster of kuberay-cluster.yaml: `kubectl apply -f cluster/kuberay-job.yaml`.
# Applying it again under a new name resumes the run, since train.run_dir is the same.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: ingest-train
spec:
  entrypoint: ingest train /opt/ingest/train/configs/one-node.yaml
  clusterSelector:
    ray.io/cluster: ingest
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      containers:
        - name: submitter
          image: ingest:0.2.0
          env:
            - name: RAY_AUTH_TOKEN
              valueFrom:
                secretKeyRef: {name: ingest, key: auth_token}
          resources:
            limits: {cpu: "1", memory: 1Gi}
