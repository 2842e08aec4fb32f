/** An external agent's commands and files. Each command runs once under its number, and several may be under way. */
import { randomUUID } from 'node:crypto';
import { posix } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import pLimit, { type Limit } from 'p-limit';
import { agentLimits } from '../../core/agent-config';
import {
  assertSameOrder,
  orderDigest,
  outcomeSchema,
  SandboxError,
  type FileRef,
  type Order,
  type Outcome,
} from '../../core/orders';
import type { TrialSpec } from '../../core/request';
import { entriesOf, type EntryData } from '../../core/trajectory';
import { hasOwnRoot } from '../sandbox/container';
import { Files } from '../sandbox/housekeeping/files';
import { housekeep } from '../sandbox/housekeeping/housekeep';
import { MAX_OUTPUT_BYTES } from '../sandbox/output';
import { SandboxBrokenError } from '../sandbox/sandbox';
import { sh } from '../sandbox/shell';
import { OBSERVATION_BYTES, Stop, type CommandOptions, type Session } from './session';

/** Each needs a runner in the sandbox. Any more wait their turn. */
const AT_ONCE = 32;
/** A trajectory must fit in memory. Past this much output, each command's is kept short. */
const MAX_RECORDED_LENGTH = 128 * 2 ** 20;
const KILL_AGAIN_MS = 200;

type Begun = EntryData['order'];

const labelOf = (n: number): string => `order/${n}`;

export class Orders {
  private readonly begun = new Map<number, Begun>();
  private readonly outcomes = new Map<number, Promise<Outcome>>();
  private readonly running = new Map<number, Promise<unknown>>();
  private readonly inTurn = pLimit(AT_ONCE);
  private readonly users = new Set<string | undefined>();
  private readonly files: Files;
  private recordedLength = 0;
  private isClosing = false;
  /** The first number past those in use. */
  next = 0;

  constructor(
    private readonly session: Session,
    private readonly spec: TrialSpec,
    /** For whatever writes to the journal. */
    private readonly inOrder: Limit,
  ) {
    this.files = new Files(session.sandbox, session.context);
    for (const { data } of entriesOf(session.entries, 'order')) this.note(data);
    for (const { data } of entriesOf(session.entries, 'command')) {
      if (data.order) this.outcomes.set(data.order.n, Promise.resolve(outcomeSchema.parse(data)));
      this.recordedLength += data.output.length + (data.stderr?.length ?? 0);
    }
  }

  get areRunning(): boolean {
    return this.running.size > 0;
  }

  async run(n: number, order: Order): Promise<Outcome> {
    const { session, spec } = this;
    const begun = {
      n,
      digest: orderDigest(session.context.trialId, order),
      command: session.hide(order.command),
    };
    const user = await this.userFor(order);
    while (!this.begun.has(n) && this.isOutOfTurns) await this.endAfterRunning();
    const earlier = this.begun.get(n);
    assertSameOrder(n, earlier?.digest, begun.digest);
    const known = this.outcomes.get(n);
    if (known) return known;

    const { stdin, stdin_base64, cwd } = order;
    this.note(begun);
    return this.start(begun, earlier !== undefined, {
      script: order.command,
      timeoutMs: 1000 * (order.timeout_sec ?? agentLimits(spec).command_timeout_sec),
      ...(cwd !== undefined && { cwd: posix.resolve(session.sandbox.paths.workdir, cwd), mayLackCwd: true }),
      env: order.env,
      user,
      stdin: stdin_base64 === undefined ? stdin : Buffer.from(stdin_base64, 'base64'),
      separateStderr: order.separate_stderr,
    });
  }

  async write(file: FileRef, source: AsyncIterable<Buffer>): Promise<void> {
    const user = await this.userFor(file);
    while (this.isOutOfTurns) await this.endAfterRunning();
    const written = await this.files.write({ ...file, user }, source);
    const data = {
      name: 'write_file',
      arguments: JSON.stringify({ ...file, ...written }),
      output: '',
      reward: null,
    };
    await this.inOrder(async () => {
      const last = this.session.entries.findLast(({ type }) => type !== 'snapshot');
      const isRepeat = last?.type === 'tool' && last.data.arguments === data.arguments;
      if (!isRepeat) await this.record('tool', data, 0);
    });
  }

  async open(file: FileRef): ReturnType<Files['open']> {
    return this.files.open({ ...file, user: await this.userFor(file) });
  }

  /** Kills the commands that still run, those of a dead worker included, and records what they came to. */
  async close(): Promise<void> {
    const { sandbox, context } = this.session;
    this.isClosing = true;
    const script = 'echo "The agent ended before this command began."; exit 1';
    for (const begun of this.begun.values())
      if (!this.outcomes.has(begun.n)) void this.start(begun, true, { script, timeoutMs: 1000 });
    // One may not have started when it is killed.
    while (this.areRunning) {
      for (const n of [...this.running.keys()]) await sandbox.stop(context.commandId(labelOf(n)));
      await Promise.race([Promise.all(this.running.values()), sleep(KILL_AGAIN_MS)]);
    }
  }

  /** Unless the model's replies count the turns, a worker may have died between a command and its snapshot. */
  async mendSnapshots(): Promise<void> {
    const { session, spec } = this;
    const last = entriesOf(session.entries, 'snapshot').at(-1)?.turn ?? -1;
    if (spec.credit && !spec.policy && last < session.turn - 1)
      await session.captures.snapshot(session.turn - 1);
  }

  private note(begun: Begun): void {
    this.begun.set(begun.n, begun);
    this.next = Math.max(this.next, begun.n + 1);
  }

  private start(begun: Begun, mayHaveBegun: boolean, options: CommandOptions): Promise<Outcome> {
    const { session } = this;
    const { n, digest, command } = begun;
    const outcome = this.inTurn(async () => {
      if (this.isClosing && !mayHaveBegun) throw new Error('The agent has ended');
      // First, so that after a crash the number still belongs to this request.
      if (!mayHaveBegun) await this.inOrder(() => session.record('order', session.turn, begun, 0));
      const charge = session.meter();
      const maxOutputBytes = this.recordedLength < MAX_RECORDED_LENGTH ? MAX_OUTPUT_BYTES : OBSERVATION_BYTES;
      const { data, elapsedMs } = await session.perform(
        labelOf(n),
        command,
        { ...options, maxOutputBytes },
        mayHaveBegun,
      );
      this.recordedLength += data.output.length + (data.stderr?.length ?? 0);
      await this.inOrder(() => this.record('command', { ...data, order: { n, digest } }, charge(elapsedMs)));
      return outcomeSchema.parse(data);
    }).finally(() => this.running.delete(n));
    this.outcomes.set(n, outcome);
    this.running.set(
      n,
      outcome.catch(() => undefined),
    );
    return outcome;
  }

  /** With a policy it belongs to the latest reply. Without one it is a turn. */
  private async record<T extends 'command' | 'tool'>(
    type: T,
    data: EntryData[T],
    elapsedMs: number,
  ): Promise<void> {
    const { session, spec } = this;
    if (spec.policy) return session.record(type, Math.max(session.turn - 1, 0), data, elapsedMs);
    await session.record(type, session.turn, data, elapsedMs);
    if (spec.credit) await session.captures.snapshot(session.turn);
    session.turn++;
  }

  private get isOutOfTurns(): boolean {
    const { max_turns = Infinity } = this.spec.agent;
    return !this.spec.policy && this.session.turn + this.running.size >= max_turns;
  }

  /** The commands that had a turn get to finish it. */
  private async endAfterRunning(): Promise<void> {
    if (!this.areRunning) throw new Stop('max_turns');
    await Promise.race(this.running.values());
  }

  /** A user that cannot run anything is the caller's mistake, and must not pass for a sandbox that the policy broke. */
  private async userFor({ user }: Pick<Order, 'user'>): Promise<string | undefined> {
    const { sandbox, context, user: own } = this.session;
    if (user === undefined || user === own || this.users.has(user)) return user ?? own;
    // The local sandbox has one user.
    const script = hasOwnRoot(sandbox) ? ':' : sh`[[ $UID == ${user} || $(id -un) == ${user} ]]`;
    const probe = await housekeep(sandbox, context, randomUUID(), script, { user }).catch(
      async (error: unknown) => {
        if (!(error instanceof SandboxBrokenError)) throw error;
        await housekeep(sandbox, context, randomUUID(), ':');
      },
    );
    if (probe?.returncode !== 0)
      throw new SandboxError('invalid', `The sandbox cannot run as the user "${user}".`);
    this.users.add(user);
    return user;
  }
}
