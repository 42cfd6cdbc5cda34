apiVersion: 1
providers:
  - name: natter
    type: file
    options:
      path: /etc/grafana/dashboards
