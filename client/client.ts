import { randomUUID } from 'node:crypto';
import { join } from 'node:path';
import { defaultDataDir, openDataDir } from '../activities/data-dir';
import { Pauses } from '../activities/pauses';
import { openStore } from '../activities/store/open';
import { FILE, readTrajectory } from '../activities/store/store';
import { variable } from '../activities/variable';
import { DEFAULT_BACKSTOP_SEC } from '../core/deadlines';
import { InputError } from '../core/errors';
import type { GroupRequest, GroupResult } from '../core/group';
import { DEFAULT_TASK_QUEUE } from '../core/names';
import { parseInput } from '../core/parse';
import { labelsSchema, parseTrialId, type TrialRequest } from '../core/request';
import type { Trial, TrialResult } from '../core/result';
import type { Tokens } from '../core/tokens';
import type { Trajectory } from '../core/trajectory';
import { connectTemporal } from '../temporal/connect';
import { Groups } from './groups';
import { listTrials, type TrialFilter } from './listing';
import type { Final, Runs } from './runs';
import { tokensOf } from './tokens';
import { Trials } from './trials';
import { despiteOutage } from './waiting';

/** How long a cancelled `run` waits for the cleanup. */
const CLEANUP_WAIT_MS = 60_000;

export interface ConnectOptions {
  /** Where the embedded Temporal server lives, when TEMPORAL_ADDRESS is not set. Default: as for the CLI. */
  dataDir?: string;
  /** The workers' store. Default: `trials` in the data directory. */
  trialsDir?: string;
  /** The workers' task queue. Default: `trialflow`. */
  taskQueue?: string;
}

export interface RunOptions {
  /** The same id with the same request is the same trial. Default: a random one. */
  id?: string;
  /** Cancels the trial. The promise then resolves, as `aborted`, once it is cleaned up. */
  signal?: AbortSignal;
}

async function runToEnd<Result extends Final, Pending extends { status: string }>(
  runs: Runs<Result, Pending>,
  request: TrialRequest,
  { id = randomUUID(), signal }: RunOptions,
): Promise<Result> {
  signal?.throwIfAborted();
  const limited = withBackstop(request);
  const backstopSec = runs.parse(id, limited, {}).limits.client_timeout_sec ?? DEFAULT_BACKSTOP_SEC;
  const backstop = AbortSignal.timeout(Math.ceil(1000 * backstopSec));
  const stop = signal ? AbortSignal.any([signal, backstop]) : backstop;
  try {
    await despiteOutage(() => runs.submit(id, limited), stop);
    return await runs.result(id, stop);
  } catch (error) {
    if (!stop.aborted) throw error;
  }
  const cleanup = AbortSignal.timeout(CLEANUP_WAIT_MS);
  await despiteOutage(() => runs.cancel(id), cleanup);
  if (backstop.aborted)
    throw new Error(
      `The ${runs.kind} "${id}" had no result after ${backstopSec} s, and is cancelled. Is a worker running?`,
    );
  return runs.result(id, cleanup);
}

/** Tells the server this client's backstop, so that it ends the trial first. */
function withBackstop(request: TrialRequest): TrialRequest {
  const value = request.limits?.client_timeout_sec ?? variable('AGENT_TRIAL_TIMEOUT') ?? DEFAULT_BACKSTOP_SEC;
  if (typeof value === 'string' && !(Number(value) > 0))
    throw new InputError(`AGENT_TRIAL_TIMEOUT must be a number of seconds above 0; got "${value}".`);
  return { ...request, limits: { ...request.limits, client_timeout_sec: Number(value) } };
}

/** Starts trials as Temporal workflows. They run on any `trialflow worker`, and go on if this process dies. */
export class TrialflowClient {
  private readonly pauses: Pauses;

  /** @internal Use `connect`. */
  constructor(
    private readonly trials: Trials,
    readonly close: () => Promise<void>,
  ) {
    this.pauses = new Pauses(trials.store, trials.taskQueue);
  }

  /** Starts a trial and waits for it. A trial that fails resolves too, with a null reward. */
  run(request: TrialRequest, options: RunOptions = {}): Promise<TrialResult> {
    return runToEnd(this.trials, request, options);
  }

  /** Starts `n` samples of one task and waits for their rewards and advantages. */
  runGroup(request: GroupRequest, options: RunOptions = {}): Promise<GroupResult> {
    return runToEnd(new Groups(this.trials), request, options);
  }

  /** Starts a trial and returns its id. */
  async start(request: TrialRequest, { id = randomUUID() }: Pick<RunOptions, 'id'> = {}): Promise<string> {
    await this.trials.submit(id, withBackstop(request));
    return id;
  }

  /** Waits for a trial that any process started. Aborting `signal` ends the wait, not the trial. */
  result(id: string, { signal }: Pick<RunOptions, 'signal'> = {}): Promise<TrialResult> {
    return this.trials.result(id, signal);
  }

  get(id: string): Promise<Trial> {
    return this.trials.get(id);
  }

  list(filter: Partial<TrialFilter> = {}): Promise<Trial[]> {
    return listTrials(this.trials, { limit: 100, ...filter });
  }

  /** Cancels a trial or a group. */
  cancel(id: string): Promise<void> {
    return this.trials.cancelEvenIfEarly(id);
  }

  /** A finished trial's messages, commands and snapshots. */
  trajectory(id: string): Promise<Trajectory | null> {
    return readTrajectory(this.trials.store, parseTrialId(id));
  }

  /** What a trainer learns from, for a finished trial of a token-in, token-out policy. */
  tokens(id: string): Promise<Tokens> {
    return tokensOf(this.trials, id);
  }

  /** The `.npy` file that `tokens` describes. */
  routedExperts(id: string): Promise<Buffer | null> {
    return this.trials.store.get(parseTrialId(id), FILE.routedExperts);
  }

  /** Holds the trials that have these labels, or all, before their next model call. */
  async pause(labels: Record<string, string> = {}): Promise<void> {
    await this.pauses.pause(parseInput(labelsSchema, labels, 'Invalid labels'));
  }

  async resume(labels: Record<string, string> = {}): Promise<void> {
    await this.pauses.resume(labels);
  }

  /** A finished trial's work, as a binary git patch. */
  patch(id: string): Promise<Buffer | null> {
    return this.trials.store.get(parseTrialId(id), FILE.finalPatch);
  }
}

/** Connects to TEMPORAL_ADDRESS, or else to the data directory's embedded server. Call `close` when done. */
export async function connect(options: ConnectOptions = {}): Promise<TrialflowClient> {
  const dataDir = openDataDir(options.dataDir ?? defaultDataDir());
  const store = await openStore(
    options.trialsDir ?? variable('TRIALFLOW_TRIALS_DIR') ?? join(dataDir.path, 'trials'),
  );
  const temporal = await connectTemporal(dataDir.path, (message) => console.error(message));
  const taskQueue = options.taskQueue ?? variable('TRIALFLOW_TASK_QUEUE') ?? DEFAULT_TASK_QUEUE;
  return new TrialflowClient(new Trials(temporal.client, store, taskQueue), () => temporal.close());
}
