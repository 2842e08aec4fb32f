import type { Readable } from 'node:stream';
import { TrialError } from '../../core/errors';
import type { Network } from '../task/environment';
import type { Feature } from '../task/features';
import type { Consent } from '../task/host-env';
import type { Task } from '../task/task';
import type { Gaps } from './gaps';
import type { Channel } from './runner';

export interface Command {
  /** Names the command's record in the sandbox. Running an id again returns its outcome and never repeats it. */
  id: string;
  /** Bash source of any length. NUL bytes are dropped, as bash drops them from a script. */
  script: string | Buffer;
  /** When it is over, the command's whole process tree is killed. The sandbox enforces it, with or without a worker. */
  timeoutMs: number;
  /** Default: the sandbox's working directory. */
  cwd?: string;
  env?: Record<string, string>;
  /** Default: the image's user. */
  user?: string;
  /** Default: none. */
  stdin?: Buffer | string;
  /** Gives standard error as `stderr`, with a limit of its own. */
  separateStderr?: boolean;
  /** Output beyond this is dropped from the middle. Default and maximum: 512 KiB. */
  maxOutputBytes?: number;
  /** Stops waiting. The command goes on, and can be attached to again. */
  signal?: AbortSignal;
}

export interface CommandResult {
  /** Standard output and error, merged. Bad UTF-8 is replaced, and a note stands where output was dropped. */
  output: string;
  stderr?: string;
  droppedBytes: number;
  /** −1 after a timeout. */
  returncode: number;
  timedOut: boolean;
  outOfMemory: boolean;
  /** Without the time for which the sandbox stood still. */
  durationMs: number;
  /** The command did not start, because its user cannot enter `cwd`. */
  lacksCwd?: boolean;
}

/** Absolute paths inside a sandbox. */
export interface SandboxPaths {
  workdir: string;
  tests: string;
  solution: string;
  logs: string;
  /** trialflow's own files. */
  state: string;
}

/** The other services of a sandbox that is a Compose project. */
export interface Sidecars {
  /** Runs `sh -c`, once for each id. Gives the exit code, or null if the service is down or time ran out. */
  run(service: string, command: Omit<Command, 'cwd' | 'env' | 'maxOutputBytes'>): Promise<number | null>;
  /** A tar archive of a file or folder, or null if there is none. */
  download(service: string, path: string): Promise<Readable | null>;
  /** Ends the agent's processes and leaves the sidecars up. The sandbox can still be opened, but runs nothing. */
  stopMain(): Promise<void>;
  /** Throws SandboxLostError if a sidecar was stopped or removed from outside. */
  assertIntact(): Promise<void>;
}

/** Every method may throw SandboxLostError or SandboxBrokenError. Any other error is worth a retry. */
export interface Sandbox {
  readonly paths: SandboxPaths;
  /** The user for trialflow's own commands. */
  readonly admin: string | undefined;
  readonly sidecars: Sidecars | undefined;
  run(command: Command): Promise<CommandResult>;
  /** Kills a running command and its descendants. A daemon that has left them lives on. */
  stop(id: string): Promise<void>;
  /** Becomes a program whose input and output are the caller's. `script` is one line of bash that ends with an `exec`. */
  attach(script: string, user: string | undefined): Promise<Channel>;
  /** Only for a task whose environment `switchesNetwork`. Safe to repeat. */
  setNetwork(network: Network): Promise<void>;
  /** Up to `maxBytes` of a regular file, or null if there is none. A later `piece` starts that many times `maxBytes` in. */
  readFile(path: string, maxBytes: number, as?: { user?: string; piece: number }): Promise<Buffer | null>;
  /** The folder must exist. Like `readFile`, it acts `as` the admin by default. */
  writeFile(path: string, bytes: Buffer, as?: { user?: string }): Promise<void>;
  /** Copies the contents of a folder on the host into a folder that exists, or into a new one inside `paths.state`. */
  upload(hostDir: string, path: string): Promise<void>;
  /** Throws if the sandbox is gone. Cheap enough for every turn. */
  assertAlive(): Promise<void>;
  /** Throws SandboxLostError if what serves it from outside was stopped: a sidecar, or the gate of its network. */
  assertIntact(): Promise<void>;
  /** Whether the sandbox is frozen from outside, or its engine does not answer. A clock should stand still meanwhile. */
  isStalled: () => boolean;
  /** Whether the way to it was cut within the last minute. Its commands were not harmed, but what is attached to it was. */
  wasJustCutOff(): boolean;
  /**
   * What was wrong with the host at any time `since`, as measured outside the sandbox. Empty if it was well.
   * By default a stall counts from the start of the last command that ended, and a lack of disk or memory from the beginning.
   */
  hostTroubles(since?: number, shortSince?: number): string[];
  /** Bytes written since the sandbox was created, where the back end can tell. */
  diskUsage(): Promise<number | undefined>;
  /** What is free on the disk that holds it, or Infinity if that is out of sight. It costs almost nothing. */
  hostFreeBytes(): number;
}

export interface SandboxRef {
  trialId: string;
  /** Tells a trial's sandboxes apart. Letters and digits. */
  role: string;
}

export interface Mount {
  source: string;
  /** Directly under the root. */
  target: string;
}

export interface Wait {
  why: string;
  /** It is a place in a queue, and no fault of the task's image. */
  isForRoom: boolean;
}

export interface SandboxSpec extends SandboxRef {
  task: Task;
  /** For every command, with templates resolved. */
  env: Record<string, string>;
  /** Folders of the host to show read-only. A sandbox that shares the host's files has them where they are, and a pod gets copies. */
  mounts?: Mount[];
  /** Default: nothing. */
  consent?: Consent;
  /** The sandbox ends itself at this time, in case no worker returns. */
  expiresAt: number;
  /** Finished work waits for it, so where room is short it goes first. */
  isUrgent?: boolean;
  /** It gets only the CPU time that other sandboxes leave. Only where the provider `canYield`. */
  yields?: boolean;
  /** Hears once that the image is here and there is room, so that the rest is quick. A back end that cannot tell says nothing. */
  onImage?: (() => void) | undefined;
  /** Hears what holds up its start, and of nothing once that is over. */
  onWait?: (wait: Wait | undefined) => void;
}

/** As much of a sandbox as decides its images. */
export type Blueprint = Pick<SandboxSpec, 'task' | 'env' | 'consent'>;

/** A kind of sandbox. It sees only the sandboxes of its own host. */
export interface SandboxProvider {
  /** The optional parts of the task format that it gives. A task that needs any other is refused by the field's name. */
  readonly features?: readonly Feature[];
  /** Describes the back end, or throws an InputError that says how to make it work. */
  check(): Promise<string>;
  gaps(task: Task): Gaps;
  /** Throws the InputError that `create` would, where `gaps` cannot tell. It makes nothing. */
  vet?(spec: Blueprint): Promise<void>;
  /** Builds or pulls what `create` would, and shares that work with it. */
  fetchImages?(spec: Blueprint, signal: AbortSignal): Promise<unknown>;
  /** Whether this host would have to build or pull the task's image. False where it cannot tell. */
  lacksImage?(task: Task): Promise<boolean>;
  /** Whether this task's sandbox would run on this machine's CPUs, and can be made to give way on them. */
  canYield?(task: Task): Promise<boolean>;
  /** Adopts the sandbox if it exists already. After an abort or an error, `destroy` removes whatever was made. */
  create(spec: SandboxSpec, signal: AbortSignal): Promise<Sandbox>;
  /** Throws SandboxLostError if there is no such sandbox. */
  open(ref: SandboxRef): Promise<Sandbox>;
  /** The sandboxes of one trial, or of all. */
  list(trialId?: string): Promise<SandboxRef[]>;
  /** Ends every process and removes every file. Succeeds if the sandbox is gone already. */
  destroy(ref: SandboxRef): Promise<void>;
  /** Where the sandboxes' files are, if that is on this machine and outside the data directory. */
  storagePath(): Promise<string | undefined>;
  /** Removes the images that this host built and has not used since `unusedSince`. Gives how many. */
  prune(unusedSince: number): Promise<number>;
  /** Drops connections. Sandboxes and their commands go on. */
  close(): void;
}

/** The task's image cannot be built or pulled, and trying again now would not help. It is a `sandbox` error if the host lacks a login. */
export class BuildError extends TrialError {
  constructor(message: string, kind: 'task' | 'sandbox' = 'task') {
    super(kind, message);
  }
}

/** The sandbox went away through no doing of what ran in it. */
export class SandboxLostError extends TrialError {
  /** With `mayBeOwnDoing`, what ran in it cannot be ruled out as the cause. The trial then does not move, which would be a second try. */
  constructor(detail: string, { mayBeOwnDoing = false } = {}) {
    super('sandbox', `The sandbox was lost: ${detail}`, {
      loss: mayBeOwnDoing ? undefined : { cause: 'sandbox_lost' },
    });
  }
}

/** trialflow's runner or housekeeping failed in a sandbox that nobody outside has stopped. Whose doing that is, `blame` decides. */
export class SandboxBrokenError extends TrialError {
  constructor(
    readonly detail: string,
    /** Whether commands may still run. */
    readonly usable: boolean,
    /** Set if the sandbox passed a limit of its own, such as on "memory". */
    readonly ownLimit?: string,
  ) {
    super('sandbox', `The sandbox broke: ${detail}`);
  }
}
