import {
  WorkflowExecutionAlreadyStartedError,
  type Client,
  type WorkflowExecutionDescription,
} from '@temporalio/client';
import { requestDigest, withoutLaterDefaults } from '../core/identity';
import { splitInputs } from '../core/inputs';
import type { Origin } from '../core/origin';
import { parseTrialId, type TrialSpec } from '../core/request';
import { startOptions } from '../core/start';
import { DamagedError } from '../core/stored';
import { completeFork, inheritanceOf } from '../store/forks';
import { writeInputs } from '../store/inputs';
import { cancelEarly, type Store } from '../store/store';
import { requestCancel } from '../temporal/visibility';
import { describe, identityOf } from './describe';
import { ConflictError, NotFoundError } from './errors';
import { waitForWorkflow } from './waiting';

export interface Final {
  status: 'scored' | 'failed' | 'aborted';
  request_sha256: string | null;
}

/**
 * What trials and groups have in common, for the CLI, the gateway and the TypeScript client alike.
 * A final result comes from the store, so it outlives its workflow.
 */
export abstract class Runs<Result extends Final, Pending extends { status: string }> {
  /** The workflow's type, which is also the word for one in messages. */
  abstract readonly kind: string;

  constructor(
    readonly client: Client,
    readonly store: Store,
    readonly taskQueue: string,
  ) {}

  /** Throws an InputError that names what is wrong. */
  abstract parse(id: string, request: unknown, origin: Origin): TrialSpec;
  protected abstract stored(id: string): Promise<Result | null>;
  /** The state of a workflow whose result is not in the store. */
  protected abstract unstored(description: WorkflowExecutionDescription): Promise<Result | Pending>;
  /** The state of one that has been accepted, and has no workflow yet. */
  protected unstarted?(id: string): Promise<Result | Pending | undefined>;

  /** Like `parse`, but first gives a fork what it leaves to its parent. */
  async resolve(id: string, request: unknown, origin: Origin): Promise<TrialSpec> {
    return this.parse(id, await completeFork(this.store, id, request), origin);
  }

  /** Starts it, unless the same request has already. Returns whether this call did. */
  async submit(id: string, request: unknown, origin: Origin = {}): Promise<boolean> {
    return this.start(id, await this.resolve(id, request, origin), origin);
  }

  /** The same for a request that is resolved already. */
  async start(id: string, spec: TrialSpec, origin: Origin): Promise<boolean> {
    const digest = requestDigest(spec);
    let existing = (await this.storedIfIntact(id))?.request_sha256;
    if (existing === undefined) {
      // Only a new fork is refused: sending a request again must always be safe.
      if (spec.fork_of && !(await describe(this.client, id)))
        await inheritanceOf(this.store, spec, spec.fork_of);
      const [slim, large] = splitInputs(withoutLaterDefaults(spec));
      const inputs = large && (await writeInputs(this.store, id, large));
      try {
        await this.client.workflow.start(this.kind, {
          ...startOptions(id, slim, { ...origin, inputs }, digest),
          taskQueue: this.taskQueue,
        });
        return true;
      } catch (error) {
        if (!(error instanceof WorkflowExecutionAlreadyStartedError)) throw error;
        const description = await describe(this.client, id);
        existing = description?.type === this.kind ? identityOf(description).request_sha256 : null;
      }
    }
    if (existing !== digest)
      throw new ConflictError(`The id "${id}" belongs to a different request. Use a new id.`);
    return false;
  }

  async get(id: string): Promise<Result | Pending> {
    const stored = await this.storedIfIntact(parseTrialId(id));
    if (stored) return stored;
    const description = await describe(this.client, id);
    if (description?.type === this.kind) return this.unstored(description);
    const promised = description ? undefined : await this.unstarted?.(id);
    if (!promised) throw new NotFoundError(`There is no ${this.kind} "${id}".`);
    return promised;
  }

  isFinal(state: Result | Pending): state is Result {
    return state.status !== 'queued' && state.status !== 'running';
  }

  /** The result once it is final, or the state when `signal` aborts. */
  wait(id: string, signal: AbortSignal): Promise<Result | Pending> {
    return waitForWorkflow(
      this.client,
      id,
      () => this.get(id),
      (state) => this.isFinal(state),
      signal,
    );
  }

  async result(id: string, signal: AbortSignal = new AbortController().signal): Promise<Result> {
    const state = await this.wait(id, signal);
    if (this.isFinal(state)) return state;
    throw signal.reason as Error;
  }

  /** Asks it to stop and clean up. Returns false if Temporal knows no such workflow. */
  cancel(id: string): Promise<boolean> {
    return requestCancel(this.client, parseTrialId(id));
  }

  /** Also covers a cancel that overtakes its submission: nothing then takes a slot. */
  async cancelEvenIfEarly(id: string): Promise<void> {
    if (!(await this.cancel(id))) await this.cancelUnstarted(id);
  }

  /** It finds the cancel in the store when it starts, unless it has started meanwhile. */
  protected async cancelUnstarted(id: string): Promise<void> {
    await cancelEarly(this.store, id);
    await requestCancel(this.client, id);
  }

  /** Temporal stands in for a damaged file, for as long as it keeps the workflow. */
  private async storedIfIntact(id: string): Promise<Result | null> {
    try {
      return await this.stored(id);
    } catch (error) {
      if (error instanceof DamagedError && (await describe(this.client, id))) return null;
      throw error;
    }
  }
}
