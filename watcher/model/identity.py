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

    def proves(self, other: "ClusterIdentity") -> bool:
        """Whether it is the same cluster, or a clone. Many clusters may share an authority."""
        if self.uid and other.uid:
            return self.uid == other.uid
        return bool(self.account) and self.account == other.account

    def contradicts(self, other: "ClusterIdentity") -> bool:
        if self.proves(other):
            return False
        if self.uid and other.uid:
            return True
        if self.authorities and other.authorities:
            return not {*self.authorities} & {*other.authorities}
        # It may be another account in one cluster, but a wrong position would lose changes.
        return bool(self.account and other.account)
