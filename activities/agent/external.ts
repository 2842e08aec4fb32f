/** An agent whose loop is its owner's. The worker only serves it, and so it is not replayed. */
import { setTimeout as sleep } from 'node:timers/promises';
import pLimit, { type Limit } from 'p-limit';
import { sha256 } from '../../core/digest';
import { SandboxError, type Briefing, type FileRef, type Order, type Outcome } from '../../core/orders';
import { DEFAULT_IDLE_SEC, type TrialSpec } from '../../core/request';
import { untilAborted } from '../../system/shared-work';
import { WorkClock } from '../../system/work-clock';
import type { Policy } from '../policy/policy';
import type { Answer, Call } from '../relay/protocol';
import { SandboxBrokenError } from '../sandbox/sandbox';
import { ModelCalls } from './model-calls';
import { Orders } from './orders';
import { Cutoff, Stop, type Session } from './session';

/** A retry can overtake the hang-up before it. */
const HANG_UP_MS = 250;
/** An owner that is waiting for the sandbox may take this long to find it. */
const NOTICE_MS = 2500;

/** The agent's owner has gone silent. */
export class Abandoned extends Error {}

export type ModelCall = Pick<Call, 'id' | 'path' | 'headers' | 'body'> & { isKeyed: boolean };

/** A method throws a SandboxError for what is wrong with its request. Any other error means that this loop is over. */
export class ExternalLoop {
  private readonly over = new AbortController();
  private readonly signal: AbortSignal;
  private readonly calls: ModelCalls | undefined;
  private readonly orders: Orders;
  private readonly inOrder: Limit;
  /** The model calls whose answers nobody has had, by their ids. */
  private readonly undelivered = new Map<string, { content: string; hungUp: AbortSignal }>();
  private visitors = 0;
  private idle: WorkClock | undefined;

  constructor(
    private readonly session: Session,
    private readonly spec: TrialSpec,
    policy: Policy | undefined,
    private readonly task: Pick<Briefing, 'instruction' | 'steps'>,
  ) {
    session.catchUp();
    this.signal = AbortSignal.any([session.context.signal, this.over.signal]);
    this.calls = policy && new ModelCalls(session, policy, spec, { during: (call) => call() }, this.signal);
    this.inOrder = this.calls?.inOrder ?? pLimit(1);
    this.orders = new Orders(session, spec, this.inOrder);
  }

  /** Throws the agent's ending. `open` lets its owner in. */
  async serve(open: () => Promise<void>): Promise<never> {
    const { session, orders } = this;
    const cutoff = setTimeout(() => this.checkTime(), Math.max(session.cutoffAt - Date.now(), 0));
    try {
      await orders.mendSnapshots();
      await open();
      if (this.visitors === 0) this.awaitOwner(NOTICE_MS);
      return await untilAborted(new Promise<never>(() => undefined), this.signal);
    } catch (ending) {
      this.over.abort(ending);
      const isVerified =
        ending instanceof Stop ||
        ending instanceof Cutoff ||
        (ending instanceof SandboxBrokenError && ending.usable);
      // The verifier's phase will find what is broken.
      if (isVerified)
        await orders.close().catch((error: unknown) => {
          if (!(error instanceof SandboxBrokenError)) throw error;
        });
      throw ending;
    } finally {
      clearTimeout(cutoff);
      this.idle?.stop();
      await Promise.allSettled([...(this.calls?.underWay.values() ?? []), this.inOrder(() => undefined)]);
    }
  }

  /** The owner is present for as long as `stay` takes. */
  async visit<T>(stay: () => Promise<T>): Promise<T> {
    this.visitors++;
    this.idle?.stop();
    try {
      return await stay();
    } finally {
      if (--this.visitors === 0 && !this.signal.aborted) this.awaitOwner();
    }
  }

  briefing(): Briefing {
    const { session, spec } = this;
    this.signal.throwIfAborted();
    return {
      ...this.task,
      system_prompt: spec.system_prompt ?? null,
      workdir: session.sandbox.paths.workdir,
      step: session.context.taskStep,
      next_command: this.orders.next,
      idle_timeout_sec: spec.agent.idle_timeout_sec ?? DEFAULT_IDLE_SEC,
    };
  }

  run(n: number, order: Order): Promise<Outcome> {
    return this.act(() => this.orders.run(n, order).finally(() => this.checkTime()));
  }

  write(file: FileRef, source: AsyncIterable<Buffer>): Promise<void> {
    return this.act(() => this.orders.write(file, source));
  }

  async read(file: FileRef): Promise<AsyncIterable<Buffer>> {
    const next = await this.act(() => this.orders.open(file));
    const take = (): Promise<Buffer | null> => this.act(next);
    return (async function* () {
      for (let piece; (piece = await take());) yield piece;
    })();
  }

  /** A call that repeats one whose caller hung up takes its place. `id` is that of the call which was served. */
  ask(call: ModelCall, hungUp: AbortSignal): Promise<Answer & { id: string }> {
    const { calls, undelivered } = this;
    return this.act(async () => {
      if (!calls) throw new SandboxError('invalid', 'This trial has no "policy", so it serves no model.');
      const content = sha256(call.path + sha256(call.body));
      const twins = (): [string, { hungUp: AbortSignal }][] =>
        [...undelivered].filter(([, old]) => !call.isKeyed && old.content === content);
      if (twins().some(([, old]) => !old.hungUp.aborted)) await sleep(HANG_UP_MS);
      const id = undelivered.has(call.id)
        ? call.id
        : (twins().find(([, old]) => old.hungUp.aborted)?.[0] ?? call.id);
      undelivered.set(id, { content, hungUp });
      const answer = await (calls.underWay.get(id) ?? calls.answer({ ...call, id, waited_ms: 0 }));
      if (!hungUp.aborted) undelivered.delete(id);
      return { ...answer, id };
    });
  }

  submit(): void {
    this.over.abort(new Stop(this.calls?.ending ?? 'submitted'));
  }

  private async act<T>(action: () => Promise<T>): Promise<T> {
    this.signal.throwIfAborted();
    try {
      return await action();
    } catch (error) {
      if (!(error instanceof SandboxError)) this.over.abort(error);
      throw error;
    }
  }

  private checkTime(): void {
    try {
      this.session.timeLeftMs();
    } catch (ending) {
      this.over.abort(ending);
    }
  }

  private awaitOwner(graceMs = 0): void {
    const { context, turn } = this.session;
    const seconds = this.spec.agent.idle_timeout_sec ?? DEFAULT_IDLE_SEC;
    if (!this.orders.areRunning && !this.calls?.underWay.size) context.report({ turn, doing: 'sampling' });
    this.idle?.stop();
    this.idle = new WorkClock();
    this.idle.after(1000 * seconds + graceMs, () =>
      this.over.abort(new Abandoned(`Its caller was silent for ${seconds} s (agent.idle_timeout_sec).`)),
    );
  }
}

/** The host's way in for the owners of external agents. */
export interface Doorway {
  /** Takes requests for `loop` until `until` aborts. Gives where. */
  open(loop: ExternalLoop, until: AbortSignal): Promise<{ url: string; key: string; machine?: string }>;
}
