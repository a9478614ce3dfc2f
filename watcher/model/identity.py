"""Telling apart clusters that have one address, as from inside their Pods or behind `kubectl proxy`."""

from msgspec import Struct


class ClusterIdentity(Struct, frozen=True, omit_defaults=True):
    """What could be learnt with the permissions at hand. Any part may be missing."""

    uid: str = ""
    """That of the namespace kube-system, which lasts as long as the cluster."""
    authorities: tuple[str, ...] = ()
    """A hash of each certificate that the server is checked against."""
    account: str = ""
    """The UID of our service account. It outlasts a change of the authority."""

    def contradicts(self, other: "ClusterIdentity") -> bool:
        if self.uid and other.uid:
            return self.uid != other.uid
        if self.account and self.account == other.account:
            return False
        return bool(self.authorities and other.authorities) and not {*self.authorities} & {*other.authorities}
