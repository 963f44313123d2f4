"""Who descends from whom, for recordings: the maps of bpf/lineages.h."""

from collections.abc import Callable, Mapping

from cmtrace.host import processes
from cmtrace.loader.btf import Btf
from cmtrace.loader.maps import Map
from cmtrace.model.memo import Memo


class Lineages:
    """A process's id is its pid, with the pid's life in the bits above."""

    def __init__(self, types: Btf, maps: Mapping[str, Map], refuse: Callable[[str], None]) -> None:
        self._maps, self._refuse = maps, refuse
        self._pids = 1 << types.enum("id_layout")["PID_BITS"]
        self._block_size = len(types.struct("pid_block")().lives)
        #: By id, the fields of a recorded event that say where its process came from.
        self.fields = Memo(self._fields)

    def pid_of(self, process_id: int) -> int:
        return process_id % self._pids

    def id_of(self, pid: int) -> int:
        index, place = divmod(pid, self._block_size)
        life: int = self._maps["pid_lives"].get(index).lives[place]
        return life * self._pids + pid

    def seed(self) -> None:
        """Adds the processes that are older than the fork hook."""
        table, chains = self._maps["lineages"], dict[int, list[int]]()
        depth = len(table.value().ids)
        # The second round is for those that were forked before their parent had been added.
        for _ in range(2):
            for process in processes.oldest_first(skip=chains):
                above = chains.get(process.parent, [])[:depth]
                chains[process.pid] = [own := self.id_of(process.pid), *above]
                if not table.store(own, table.value(tuple(above))):
                    self._refuse("lineages")

    def _fields(self, process_id: int) -> dict[str, object]:
        lineage = self._maps["lineages"].get(process_id)
        if not (lineage := lineage or self._maps["ended_lineages"].get(process_id)):
            self._refuse("lineages")
        ids = [process_id, *filter(None, lineage.ids if lineage else ())]
        lives = [each // self._pids for each in ids]
        while lives and not lives[-1]:
            lives.pop()
        return {"ancestors": tuple(map(self.pid_of, ids[1:])), "pid_lives": tuple(lives)}
