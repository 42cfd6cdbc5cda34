"""Who should own which partition. Every replica computes the same from the same facts."""

from collections.abc import Collection, Mapping


def assign(partitions: range, members: Collection[str], owners: Mapping[int, str]) -> dict[int, str]:
    """Shares differ by at most one, and no partition moves unless that requires it."""
    if not members:
        return {}
    owned = {member: [number for number in partitions if owners.get(number) == member] for member in members}
    share, spare = divmod(len(partitions), len(members))
    ranked = sorted(members, key=lambda member: (-len(owned[member]), member))
    quotas = {member: share + (rank < spare) for rank, member in enumerate(ranked)}
    target = {number: member for member in members for number in owned[member][: quotas[member]]}
    free = (number for number in partitions if number not in target)
    vacancies = (member for member in sorted(members) for _ in range(quotas[member] - len(owned[member])))
    return target | dict(zip(free, vacancies, strict=True))
