"""The way into a cluster: kubeconfig files, exec plugins and tokens."""
