apiVersion: 1
providers:
  - name: resay
    type: file
    options:
      path: /etc/grafana/dashboards
