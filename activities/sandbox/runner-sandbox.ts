import { randomUUID } from 'node:crypto';
import { setTimeout as sleep } from 'node:timers/promises';
import { HOUSEKEEPING_MS } from '../../core/deadlines';
import { clip, TrialError } from '../../core/errors';
import { untilAborted } from '../../system/shared-work';
import type { Network } from '../task/environment';
import { commandMark } from './marks';
import { capOutput, MAX_OUTPUT_BYTES } from './output';
import {
  CutOffError,
  PIECE_BYTES,
  Runner,
  RunnerGoneError,
  type Channel,
  type RequestOptions,
  type RunnerReply,
} from './runner';
import {
  SandboxBrokenError,
  type Command,
  type CommandResult,
  type Sandbox,
  type SandboxPaths,
  type Sidecars,
} from './sandbox';
import { sh } from './shell';
import { Vitals, type Outside } from './vitals';

/** What a kind of sandbox must supply. RunnerSandbox does the rest. */
export interface Backend {
  paths: SandboxPaths;
  admin: string | undefined;
  /** Whom commands run as when they name nobody, if that is not the admin. */
  defaultUser?: string | undefined;
  /** Whether /sys/fs/cgroup describes the sandbox rather than the host. */
  ownCgroup: boolean;
  outside: Outside;
  /** Starts RUNNER_ARGV in the sandbox. Here and in `upload`, a RunnerGoneError is the sandbox's refusal, and any other error the host's. A CutOffError is waited out. */
  connect(user: string | undefined): Promise<Channel>;
  /** The line to send for a script of `Sandbox.attach`, if that is not the script itself. */
  attaching?(script: string): string;
  /** Throws SandboxLostError or SandboxBrokenError if the sandbox cannot run commands, and says why. */
  diagnose(): Promise<void>;
  upload(hostDir: string, path: string): Promise<void>;
  /** Without it, the runner measures from the inside. */
  diskUsage?(): Promise<number | undefined>;
  /** For the features `compose` and `network-switch`. */
  sidecars?: Sidecars;
  setNetwork?(network: Network): Promise<void>;
  /** Throws SandboxLostError if what serves it from outside has ended: the gate of its network, or its pod. */
  assertServed?(): Promise<unknown>;
}

/** Linux allows 128 KiB for one argument. A longer command travels as a file. */
const MAX_INLINE_BYTES = 100_000;
/** How long past its limit a command may stay unanswered, for killing it on a busy host. */
const ANSWER_GRACE_MS = 20_000;
/** How soon, and at last how often, a sandbox that has not answered yet is examined. */
const CHECKUP_MS = { first: 1000, max: 5000 };
const RECONNECT_DELAYS_MS = [0, 100, 400, 1500];
const LONGEST_CUT_OFF_DELAY_MS = 2000;

/** See `execute` in runner.sh. The first release's records lack the last field. */
const OUTCOME = /^\d{1,3} [01] [01] \d{1,9} [a-z]{6}( [01])?$/;

const CLOSED = new RunnerGoneError('the connection was closed');

/** The number that `split` means by a suffix such as "aaaabc". */
const pieceNumber = (suffix: string): number =>
  Buffer.from(suffix).reduce((number, letter) => number * 26 + letter - 97, 0);

/** A megabyte a second is slower than any sandbox that works. */
const transferMs = (bytes: number): number =>
  Math.min(HOUSEKEEPING_MS.brief + bytes / 1000, HOUSEKEEPING_MS.bulk);

export class RunnerSandbox implements Sandbox {
  readonly paths: SandboxPaths;
  readonly admin: string | undefined;
  readonly sidecars: Sidecars | undefined;
  private readonly runners = new Map<Runner, { user: string | undefined; busy: boolean }>();
  private readonly vitals: Vitals;
  private disconnected = false;
  /** When the last command that ran to its end began. */
  private workedAt = 0;

  constructor(private readonly backend: Backend) {
    this.paths = backend.paths;
    this.admin = backend.admin;
    this.sidecars = backend.sidecars;
    this.vitals = new Vitals(backend.outside);
  }

  readonly isStalled = (): boolean => this.vitals.isStalled();

  wasJustCutOff(): boolean {
    return this.backend.outside.remote?.wasJustCutOff() ?? false;
  }

  hostTroubles(since?: number, shortSince = since ?? 0): string[] {
    return this.vitals.troubles(since ?? this.workedAt, shortSince);
  }

  /** Makes the folders that every sandbox has. */
  async prepare(): Promise<void> {
    const { logs } = this.paths;
    await this.request(this.admin, [
      'prepare',
      logs,
      ...['agent', 'verifier', 'artifacts'].map((name) => `${logs}/${name}`),
    ]).catch((error: unknown) => {
      // Otherwise it would pass for a fault of the image.
      const host = error instanceof SandboxBrokenError ? this.hostTroubles() : [];
      throw host.length > 0 ? new Error(`Cannot prepare the sandbox: ${host.join('; ')}`) : error;
    });
  }

  async run(command: Command): Promise<CommandResult> {
    const { id, user, timeoutMs, signal } = command;
    const startedAt = Date.now();
    let script = Buffer.from(command.script);
    if (script.includes(0)) script = Buffer.from(script.filter((byte) => byte !== 0));
    if (script.length > MAX_INLINE_BYTES) {
      const path = `${this.paths.state}/${randomUUID()}`;
      await this.write(user, path, script);
      script = Buffer.from(sh`eval "$(<${path})"`);
    }
    if (command.stdin?.length) {
      const path = `${this.paths.state}/${randomUUID()}`;
      await this.write(user, path, Buffer.from(command.stdin));
      script = Buffer.concat([Buffer.from(sh`exec <${path}; command -p rm -f -- ${path}; `), script]);
    }
    const env = Object.entries(command.env ?? {}).map(([name, value]) => `${name}=${value}`);
    const { details, body } = await this.request(
      user,
      [
        command.separateStderr ? 'run_apart' : 'run',
        id,
        commandMark(this.paths.state, id),
        String(Math.ceil(timeoutMs / 10)),
        command.cwd ?? this.paths.workdir,
        script,
        ...env,
      ],
      { maxReplyBytes: 4 * PIECE_BYTES, timeoutMs: timeoutMs + ANSWER_GRACE_MS, signal },
    );

    const [code, timedOut, outOfMemory, hundredths, secondPiece = '', homeless] = details;
    const isNodesKill =
      outOfMemory === '1' &&
      this.backend.outside.remote &&
      (await this.request(user, ['memory'], { signal })).status === 'roomy';
    if (this.vitals.wasShort(startedAt, outOfMemory === '1', isNodesKill))
      throw new SandboxBrokenError('a command ran short of disk or memory', true);
    if (!OUTCOME.test(details.join(' '))) throw new SandboxBrokenError("a command's record is garbled", true);
    if (timedOut === '1' && user !== this.admin) {
      const age = Math.max(Number(hundredths), Math.ceil((Date.now() - startedAt) / 10)) + 10;
      await this.request(this.admin, ['reap', id, commandMark(this.paths.state, id), String(age)], {
        signal,
      });
    }
    this.workedAt = startedAt;
    const maxBytes = Math.min(command.maxOutputBytes ?? MAX_OUTPUT_BYTES, MAX_OUTPUT_BYTES);
    const capped = (bytes: Buffer, piece = 'b'): ReturnType<typeof capOutput> =>
      capOutput(bytes, (pieceNumber(piece) - 1) * PIECE_BYTES, maxBytes);
    const errors = command.separateStderr
      ? await this.request(user, ['errors', id], { maxReplyBytes: 4 * PIECE_BYTES, signal })
      : undefined;
    return {
      ...capped(body, secondPiece),
      ...(errors && { stderr: capped(errors.body, errors.details[0]).output }),
      returncode: timedOut === '1' ? -1 : Number(code),
      timedOut: timedOut === '1',
      outOfMemory: outOfMemory === '1',
      durationMs: Number(hundredths) * 10,
      ...(homeless === '1' && { lacksCwd: true }),
    };
  }

  async stop(id: string): Promise<void> {
    await this.request(this.admin, ['stop', id, commandMark(this.paths.state, id)]);
  }

  async attach(script: string, user: string | undefined): Promise<Channel> {
    const channel = await this.outlastingCuts(() => this.backend.connect(user));
    // Bash reads no further than the end of the line, so what follows is the program's.
    channel.stdin.write(`${this.backend.attaching?.(script) ?? script}\n`);
    return channel;
  }

  async setNetwork(network: Network): Promise<void> {
    if (!this.backend.setNetwork) throw new Error('This kind of sandbox cannot change its network');
    await this.backend.setNetwork(network);
  }

  async readFile(
    path: string,
    maxBytes: number,
    { user, piece }: { user?: string; piece: number } = { user: this.admin, piece: 0 },
  ): Promise<Buffer | null> {
    const { status, body } = await this.request(user, ['read', path, String(maxBytes), String(piece)], {
      maxReplyBytes: maxBytes,
      timeoutMs: transferMs(maxBytes),
    });
    return status === 'done' ? body : null;
  }

  writeFile(path: string, bytes: Buffer, { user }: { user?: string } = { user: this.admin }): Promise<void> {
    return this.write(user, path, bytes);
  }

  async upload(hostDir: string, path: string): Promise<void> {
    const copy = (): Promise<void> => this.outlastingCuts(() => this.backend.upload(hostDir, path));
    // A pod's connection starts in the working directory, which a command may have removed.
    if (this.backend.outside.remote) await this.request(this.admin, ['mkdir', this.paths.workdir]);
    try {
      // As for a request, a silence may be that of one connection.
      await copy().catch((error: unknown) =>
        error instanceof RunnerGoneError && error.silent ? copy() : Promise.reject(error as Error),
      );
    } catch (error) {
      await this.backend.diagnose();
      throw error instanceof RunnerGoneError
        ? new SandboxBrokenError(`it takes no files (${error.message})`, false)
        : error;
    }
  }

  async assertAlive(): Promise<void> {
    // Runners end with their sandbox, so an attached one is proof enough.
    if ([...this.runners.keys()].every((runner) => runner.closed)) await this.backend.diagnose();
  }

  async assertIntact(): Promise<void> {
    await this.sidecars?.assertIntact();
    await this.backend.assertServed?.();
  }

  async diskUsage(): Promise<number | undefined> {
    if (!this.backend.diskUsage) return this.measureInside();
    const named = await this.backend.diskUsage();
    return named === undefined ? undefined : named + (await this.vitals.unlinkedBytes());
  }

  hostFreeBytes(): number {
    return this.vitals.freeBytes();
  }

  /** Drops the connections for good. Commands that are running go on. */
  disconnect(): void {
    this.disconnected = true;
    for (const runner of this.runners.keys()) runner.close();
  }

  /** A sandbox that cannot tell has only the limit that its back end enforces. */
  private async measureInside(): Promise<number | undefined> {
    const reply = await this.send(this.admin, ['usage'], {}).catch(() => undefined);
    return /^\d{1,15}$/.test(reply?.details[0] ?? '') ? 512 * Number(reply?.details[0]) : undefined;
  }

  /** It ends when the back end gives the sandbox up. */
  private async outlastingCuts<T>(work: () => Promise<T>, signal?: AbortSignal): Promise<T> {
    for (let delayMs = 50; ; delayMs = Math.min(2 * delayMs, LONGEST_CUT_OFF_DELAY_MS)) {
      try {
        return await work();
      } catch (error) {
        if (!(error instanceof CutOffError) || this.disconnected) throw error;
      }
      await this.backend.diagnose();
      await sleep(delayMs * (0.5 + Math.random()), undefined, { signal });
    }
  }

  private async write(user: string | undefined, path: string, payload: Buffer): Promise<void> {
    await this.request(user, ['write', path, String(payload.length)], {
      payload,
      timeoutMs: transferMs(payload.length),
    });
  }

  /** Every request is safe to send again, so a lost runner is replaced and asked once more. */
  private async request(
    user: string | undefined,
    fields: (string | Buffer)[],
    options: Partial<RequestOptions> = {},
  ): Promise<RunnerReply> {
    let failure: unknown = CLOSED;
    let silences = 0;
    for (const delayMs of RECONNECT_DELAYS_MS) {
      if (delayMs > 0) await sleep(delayMs, undefined, { signal: options.signal });
      if (this.disconnected) throw failure;
      try {
        const reply = await this.outlastingCuts(() => this.send(user, fields, options), options.signal);
        if (reply.status === 'error')
          throw new SandboxBrokenError(`the runner ${clip(reply.details.join(' '), 500)}`, true);
        if (reply.status === 'orphaned')
          throw new SandboxBrokenError("a command killed trialflow's runner", true);
        if (reply.status === 'wiped')
          throw new SandboxBrokenError(
            `a command removed coreutils, or trialflow's records in ${this.paths.state}`,
            false,
          );
        return reply;
      } catch (error) {
        options.signal?.throwIfAborted();
        // From the inside, a sandbox that is being removed looks just like a broken one.
        await this.backend.diagnose();
        if (error instanceof TrialError || error instanceof RangeError) throw error;
        failure = error;
        // A silent runner is replaced once: the next one can tell whether a command stopped it.
        if (error instanceof RunnerGoneError && error.silent && ++silences > 1) break;
        await this.waitOutStall(options.signal);
      }
    }
    if (!(failure instanceof RunnerGoneError) || this.disconnected) throw failure;
    throw new SandboxBrokenError(`no runner works in it (${failure.message})`, false);
  }

  private async waitOutStall(signal: AbortSignal | undefined): Promise<void> {
    while (!this.disconnected && this.isStalled()) {
      this.vitals.assertNotAbandoned();
      await sleep(RECONNECT_DELAYS_MS[1], undefined, { signal });
    }
  }

  private async send(
    user: string | undefined,
    fields: (string | Buffer)[],
    options: Partial<RequestOptions>,
  ): Promise<RunnerReply> {
    for (const runner of this.runners.keys()) if (runner.closed) this.runners.delete(runner);
    const idle = [...this.runners].find(([, state]) => state.user === user && !state.busy);
    const [runner, state] = idle ?? [
      new Runner(await this.backend.connect(user), this.isStalled),
      { user, busy: true },
    ];
    state.busy = true;
    // Most requests are answered long before, and aborting a wait costs more than clearing a timer.
    let answered: AbortController | undefined;
    const checkup = setTimeout(
      () => void this.watch(runner, (answered = new AbortController()).signal),
      CHECKUP_MS.first,
    );
    try {
      if (!idle) {
        this.runners.set(runner, state);
        if (this.disconnected) runner.close();
        await runner.start(this.paths.state, this.backend.ownCgroup, ANSWER_GRACE_MS);
      }
      const reply = await runner.request(fields, {
        maxReplyBytes: 0,
        timeoutMs: HOUSEKEEPING_MS.brief,
        ...options,
      });
      // It may have outlived its sandbox, and would pass for a sign of life.
      if (reply.status === 'wiped') runner.close();
      return reply;
    } finally {
      clearTimeout(checkup);
      answered?.abort();
      state.busy = false;
    }
  }

  /** In a fork storm the runner is stuck and cannot say so. Only a look from outside finds that. */
  private async watch(runner: Runner, signal: AbortSignal): Promise<void> {
    for (let waitMs = 2 * CHECKUP_MS.first; !signal.aborted; waitMs = Math.min(2 * waitMs, CHECKUP_MS.max)) {
      try {
        this.vitals.assertNotAbandoned();
        await untilAborted(this.backend.diagnose(), signal);
      } catch (error) {
        if (error instanceof TrialError) return runner.close(error);
      }
      await sleep(waitMs, undefined, { signal }).catch(() => undefined);
    }
  }
}
