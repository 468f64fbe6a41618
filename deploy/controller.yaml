# isn controller --config controller.yaml
# Each key is an option of that command, and a flag wins over it. Paths start at this file's folder.
topology: fabric.yaml
listen: 127.0.0.1:50051
http: 127.0.0.1:9180
log_format: text

# Plan and report, and change nothing. Take this out to let ISN steer.
observe: true

# To listen beyond this machine: a folder from deploy/make-certificate.
# tls: controller

# To read routers: the file that holds SNMP's secrets. None goes in this file.
# snmp: snmp.yaml

# For a standby, with ISN_ETCD_USER and ISN_ETCD_PASSWORD in the environment.
# state: etcd://10.9.0.2:2379,10.9.0.3:2379,10.9.0.4:2379
