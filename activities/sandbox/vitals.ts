import { statfsSync } from 'node:fs';
import { freemem } from 'node:os';
import { isFrozen, memoryKill } from '../../system/cgroups';
import { unlinkedBytes } from '../../system/unlinked';
import { SandboxLostError } from './sandbox';

/** What can be seen of a sandbox from its host. A back end gives what it has. */
export interface Outside {
  /** Folders on the disks that its files are on. */
  disks: string[];
  /** Its process 1. Nothing inside can stop that one, or freeze it. */
  pid?: number | undefined;
  memoryCgroup?: string | undefined;
  /** The latest that its engine has said, and for how long a question to it has been open. */
  engine?: () => { silentMs: number; isPaused: boolean };
  /** For a sandbox on a cluster's node. Being cut off from it stops the clocks, and harms nothing that runs in it. */
  remote?: { isCutOff: () => boolean; isNodeSilent: () => boolean; wasJustCutOff: () => boolean };
}

const FULL = { bytes: 4 * 2 ** 20, files: 16 };
const LOW_MEMORY_BYTES = 64 * 2 ** 20;
/** A clock stops for the first. A busy engine may take that long, so only the second is evidence. */
const ENGINE_SILENCE_MS = { stalled: 1000, unwell: 5000 };
const LONGEST_FREEZE_MS = 300_000;

export const DISK_FULL = "the host's disk was full";
const STALLS = {
  frozen: 'the sandbox was frozen',
  silent: 'the engine did not answer',
  node: 'its node had stopped reporting',
};
const KILL = 'the host ran out of memory, and killed a process of a sandbox that was within its own limit';

/** Infinity for what the disk does not tell. */
function freeOn(path: string): typeof FULL {
  try {
    const { bavail, bsize, blocks, files, ffree } = statfsSync(path);
    return { bytes: blocks > 0 ? bavail * bsize : Infinity, files: files > 0 ? ffree : Infinity };
  } catch {
    return { bytes: Infinity, files: Infinity };
  }
}

function isFull(path: string): boolean {
  const { bytes, files } = freeOn(path);
  return bytes < FULL.bytes || files < FULL.files;
}

/** The health of a sandbox's host. It is sampled by whoever waits on the sandbox, and remembers when each trouble was last seen. */
export class Vitals {
  private readonly seenAt = new Map<string, number>();
  private frozenSince?: number;

  constructor(private readonly outside: Outside) {}

  isStalled(): boolean {
    const { pid, engine, remote } = this.outside;
    if (remote) {
      this.note(STALLS.node, remote.isNodeSilent());
      return remote.isNodeSilent() || remote.isCutOff();
    }
    const { silentMs = 0, isPaused = false } = engine?.() ?? {};
    const frozen = isPaused || (pid !== undefined && isFrozen(pid));
    this.frozenSince = frozen ? (this.frozenSince ?? Date.now()) : undefined;
    this.note(STALLS.frozen, frozen);
    this.note(STALLS.silent, silentMs > ENGINE_SILENCE_MS.unwell);
    this.note('the host was short of memory', process.platform === 'linux' && freemem() < LOW_MEMORY_BYTES);
    this.note(DISK_FULL, this.outside.disks.some(isFull));
    return frozen || silentMs > ENGINE_SILENCE_MS.stalled;
  }

  /** A sandbox that nobody thaws must not hold its slot until the deadline. */
  assertNotAbandoned(): void {
    if (Date.now() - (this.frozenSince ?? Infinity) > LONGEST_FREEZE_MS)
      throw new SandboxLostError(`it was frozen from outside for over ${LONGEST_FREEZE_MS / 1000} s`);
  }

  /** Whether the host lacked disk or memory for a command that began at `since`. The runner's word on a memory kill only prompts a look. */
  wasShort(since: number, outOfMemory: boolean, isNodesKill = false): boolean {
    this.note(DISK_FULL, this.outside.disks.some(isFull));
    this.note(KILL, outOfMemory && (isNodesKill || memoryKill(this.outside.memoryCgroup) === 'host'));
    return [DISK_FULL, KILL].some((trouble) => (this.seenAt.get(trouble) ?? -1) >= since);
  }

  /** A stall harms only what it interrupts. A lack of disk or memory may leave damage that shows later. */
  troubles(stalledSince: number, shortSince: number): string[] {
    this.isStalled();
    if (!this.seenAt.has(KILL)) this.note(KILL, memoryKill(this.outside.memoryCgroup) === 'host');
    return [...this.seenAt].flatMap(([trouble, at]) =>
      at >= (Object.values(STALLS).includes(trouble) ? stalledSince : shortSince) ? trouble : [],
    );
  }

  freeBytes(): number {
    return Math.min(...this.outside.disks.map((path) => freeOn(path).bytes));
  }

  /** pytest, for one, captures what a test prints in a file without a name. */
  async unlinkedBytes(): Promise<number> {
    const { pid } = this.outside;
    return pid === undefined ? 0 : unlinkedBytes(`/proc/${pid}/root/proc`);
  }

  private note(trouble: string, isSeen: boolean): void {
    if (isSeen) this.seenAt.set(trouble, Date.now());
  }
}
