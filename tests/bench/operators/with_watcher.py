from tests.bench.operators import GROUP, deployment_for, is_available
from watcher import Owned, Reconciler, Related


class Websites(Reconciler):
    kind = f"websites.{GROUP}"
    name = "websites"
    deployments = Owned("Deployment")
    settings = Related("ConfigMap")
    finalizer = f"{GROUP}/dns"

    def reconcile(self, site):
        settings = (self.settings.get(site["spec"]["settings"]) or {}).get("data", {})
        deployment = self.deployments.apply(deployment_for(site["metadata"]["name"], site["spec"], settings))
        self.set_condition("Ready", is_available(deployment))

    def finalize(self, site):
        pass
