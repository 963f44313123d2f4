# cmtrace on every Linux node, for Prometheus. Push the image to your registry, and name it below.
# docs/install.md says why each privilege is here. It needs Kubernetes 1.30, for appArmorProfile.
apiVersion: v1
kind: Namespace
metadata:
  name: cmtrace
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: cmtrace
  namespace: cmtrace
  labels:
    app.kubernetes.io/name: cmtrace
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: cmtrace
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cmtrace
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9747"
    spec:
      hostPID: true # for owners, other pods' namespaces, and the runtime's files in /proc/1/root
      automountServiceAccountToken: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
      containers:
        - name: cmtrace
          image: localhost/cmtrace:0.1.0
          args:
            - serve
            - --listen=0.0.0.0:9747
            - --exclude-port=9747
            - --by=pod_namespace,pod,container_name,comm,raddr
          ports:
            - name: metrics
              containerPort: 9747
          readinessProbe:
            tcpSocket:
              port: 9747
          resources:
            requests:
              cpu: 20m
              memory: 128Mi
            limits:
              memory: 512Mi # the kernel's maps count too
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
              add:
                - SYS_ADMIN # BPF, the types of modules, and entering namespaces
                - SYS_PTRACE # other processes' namespaces and files
                - DAC_READ_SEARCH # other users' sockets
                - SYSLOG # kernel symbols, for causes; only before Linux 5.19
                - SYS_RESOURCE # locked memory; only on Linux 5.10
            seccompProfile:
              type: RuntimeDefault
            # The default profiles keep a container from other processes' entries in /proc.
            appArmorProfile:
              type: Unconfined
            seLinuxOptions:
              type: spc_t
          volumeMounts:
            - name: cgroups
              mountPath: /sys/fs/cgroup
              readOnly: true
      volumes:
        - name: cgroups
          hostPath:
            path: /sys/fs/cgroup
            type: Directory
