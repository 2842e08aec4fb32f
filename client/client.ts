import { randomUUID } from 'node:crypto';
import { Shelf } from '../activities/programs/shelf';
import { TaskPins } from '../activities/task/pin';
import { loadTask } from '../activities/task/task';
import { join, resolve } from 'node:path';
import { defaultDataDir, openDataDir } from '../system/data-dir';
import { Pauses } from '../store/pauses';
import { openStore } from '../store/open';
import { FILE, readTrajectory, readVerifierOutput } from '../store/store';
import { variable } from '../system/variable';
import { DEFAULT_BACKSTOP_SEC, MAX_SECONDS } from '../core/deadlines';
import { InputError } from '../core/errors';
import type { GroupRequest, GroupResult } from '../core/group';
import { DEFAULT_TASK_QUEUE, taskNamed } from '../core/names';
import { parseInput } from '../core/parse';
import { labelsSchema, parseTrialId, type ForkOf, type TrialRequest } from '../core/request';
import { isFinal, type Checkpoints, type Trial, type TrialResult } from '../core/result';
import type { Tokens } from '../core/tokens';
import type { Trajectory } from '../core/trajectory';
import { connectTemporal } from '../temporal/connect';
import { Doors } from './doors';
import { NotFoundError } from './errors';
import { Groups } from './groups';
import { Listing, type TrialFilter } from './listing';
import type { Final, Runs } from './runs';
import { Sandbox } from './sandbox';
import { sequencesOf, tokensOf } from './tokens';
import { Trials } from './trials';
import { awaitCalls, checkpointsOf, requestOf, trajectoryNow } from './watching';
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

/** A request that goes on from another trial's checkpoint. What it leaves out is that trial's. */
export type ForkRequest<Whole extends TrialRequest = TrialRequest> = Omit<Whole, 'task' | 'policy'> & {
  fork_of: ForkOf;
  task?: string;
  /** Laid over the parent's, unless it names a `base_url`. */
  policy?: Partial<NonNullable<TrialRequest['policy']>>;
};

type AnyRequest = TrialRequest | ForkRequest;

async function runToEnd<Result extends Final, Pending extends { status: string }>(
  runs: Runs<Result, Pending>,
  request: AnyRequest,
  { id = randomUUID(), signal }: RunOptions,
): Promise<Result> {
  signal?.throwIfAborted();
  const limited = withBackstop(request);
  const backstopSec = (await runs.resolve(id, limited, {})).limits.client_timeout_sec ?? DEFAULT_BACKSTOP_SEC;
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

const within = (seconds: number, signal: AbortSignal | undefined): AbortSignal =>
  AbortSignal.any([AbortSignal.timeout(Math.ceil(1000 * seconds)), ...(signal ? [signal] : [])]);

/** Tells the server this client's backstop, so that it ends the trial first. */
function withBackstop(request: AnyRequest): AnyRequest {
  const value = request.limits?.client_timeout_sec ?? variable('AGENT_TRIAL_TIMEOUT') ?? DEFAULT_BACKSTOP_SEC;
  if (typeof value === 'string' && !(Number(value) > 0))
    throw new InputError(`AGENT_TRIAL_TIMEOUT must be a number of seconds above 0; got "${value}".`);
  return { ...request, limits: { ...request.limits, client_timeout_sec: Number(value) } };
}

/** Starts trials as Temporal workflows. They run on any `trialflow worker`, and go on if this process dies. */
export class TrialflowClient {
  private readonly pauses: Pauses;
  private listing?: Listing;
  private doors?: Doors;

  /** @internal Use `connect`. */
  constructor(
    private readonly trials: Trials,
    readonly close: () => Promise<void>,
    private readonly dataDir: string,
  ) {
    this.pauses = new Pauses(trials.store, trials.taskQueue);
  }

  /** Starts a trial and waits for it. A trial that fails resolves too, with a null reward. */
  async run(request: TrialRequest | ForkRequest, options: RunOptions = {}): Promise<TrialResult> {
    return runToEnd(this.trials, this.withKnownAgent(request), options);
  }

  /** Starts `n` samples of one task and waits for their rewards and advantages. */
  async runGroup(
    request: GroupRequest | ForkRequest<GroupRequest>,
    options: RunOptions = {},
  ): Promise<GroupResult> {
    return runToEnd(new Groups(this.trials), this.withKnownAgent(request), options);
  }

  /** Starts a trial and returns its id. */
  async start(
    request: TrialRequest | ForkRequest,
    { id = randomUUID() }: Pick<RunOptions, 'id'> = {},
  ): Promise<string> {
    await this.trials.submit(id, withBackstop(this.withKnownAgent(request)));
    return id;
  }

  /** Starts a trial whose loop is yours, and waits for its sandbox. `signal` ends its calls, and `close` the trial. */
  async sandbox(
    task: string | TrialRequest,
    { id = randomUUID(), signal }: RunOptions = {},
  ): Promise<Sandbox> {
    const given = typeof task === 'string' ? { task } : task;
    const request = withBackstop({ ...given, agent: { name: 'external', ...given.agent } });
    const backstopSec = this.trials.parse(id, request, {}).limits.client_timeout_sec ?? DEFAULT_BACKSTOP_SEC;
    const stop = within(backstopSec, signal);
    await despiteOutage(() => this.trials.submit(id, request), stop);
    return this.enter(id, stop);
  }

  /** The sandbox of an external agent that was submitted already, such as a group's member. */
  join(id: string, { signal }: Pick<RunOptions, 'signal'> = {}): Promise<Sandbox> {
    return this.enter(parseTrialId(id), within(MAX_SECONDS, signal));
  }

  private async enter(id: string, stop: AbortSignal): Promise<Sandbox> {
    const box = new Sandbox(id, this.trials, (this.doors ??= new Doors(this.trials)), stop);
    try {
      await box.enter();
    } catch (error) {
      // Otherwise it has ended, is another agent's, or does not exist.
      if (!(error instanceof InputError)) await box.close();
      throw error;
    }
    return box;
  }

  /** Puts a task's folder in the store, unless it is there, and gives a name for requests. Throws if it does not load. */
  async uploadTask(dir: string): Promise<string> {
    loadTask(resolve(dir));
    return taskNamed((await new TaskPins(this.trials.store, this.dataDir).pin(resolve(dir))).sha256);
  }

  private withKnownAgent(request: AnyRequest): AnyRequest {
    new Shelf(this.dataDir).assertKnown(request.agent?.name ?? 'bash');
    return request;
  }

  /** Waits for a trial that any process started. Aborting `signal` ends the wait, not the trial. */
  result(id: string, { signal }: Pick<RunOptions, 'signal'> = {}): Promise<TrialResult> {
    return this.trials.result(id, signal);
  }

  get(id: string): Promise<Trial> {
    return this.trials.get(id);
  }

  list(filter: Partial<TrialFilter> = {}): Promise<Trial[]> {
    return (this.listing ??= new Listing(this.trials, this.dataDir)).list({ limit: 100, ...filter });
  }

  /** Cancels a trial or a group. */
  cancel(id: string): Promise<void> {
    return this.trials.cancelEvenIfEarly(id);
  }

  /** A trial's messages, commands and snapshots, so far. */
  async trajectory(id: string): Promise<Trajectory | null> {
    const stored = await readTrajectory(this.trials.store, parseTrialId(id));
    return (
      stored ??
      trajectoryNow(this.trials, id).catch((error: unknown) => {
        if (error instanceof NotFoundError) return null;
        throw error;
      })
    );
  }

  /** What was asked, less secrets, with the model, the tools and trialflow's version. */
  request(id: string): ReturnType<typeof requestOf> {
    return requestOf(this.trials, id);
  }

  /** The turns that a trial can be forked at, so far. */
  checkpoints(id: string): Promise<Checkpoints> {
    return checkpointsOf(this.trials, id);
  }

  /** What the verifier printed. Empty until the trial has ended. */
  async verifierOutput(id: string): Promise<string> {
    const trial = await this.trials.get(id);
    return isFinal(trial) ? readVerifierOutput(this.trials.store, trial) : '';
  }

  /** What a trainer learns from, for a finished trial of a token-in, token-out policy. */
  tokens(id: string): Promise<Tokens> {
    return tokensOf(this.trials, id);
  }

  /** The same for each of its sequences, in the order they began. A program may make several. */
  sequences(id: string): Promise<Tokens[]> {
    return sequencesOf(this.trials, id);
  }

  /** The `.npy` file that `tokens` describes, or that of the sequence with this index. */
  async routedExperts(id: string, sequence?: number): Promise<Buffer | null> {
    const isMain = sequence === undefined || (await this.sequences(id))[sequence]?.kind === 'main';
    return this.trials.store.get(
      parseTrialId(id),
      isMain ? FILE.routedExperts : FILE.routedExpertsOf(sequence),
    );
  }

  /** Holds the trials that have these labels, or all, before their next model call. With `waitSec` it waits for the calls under way, and throws if they take longer. */
  async pause(labels: Record<string, string> = {}, { waitSec }: { waitSec?: number } = {}): Promise<void> {
    const wanted = parseInput(labelsSchema, labels, 'Invalid labels');
    await this.pauses.pause(wanted);
    const calls = waitSec === undefined ? 0 : await awaitCalls(this.trials, wanted, waitSec);
    if (calls > 0)
      throw new Error(`The pause holds, but ${calls} calls are still under way after ${waitSec ?? 0} s.`);
  }

  /** Gives the labels of the pauses that still hold. */
  resume(labels: Record<string, string> = {}): Promise<Record<string, string>[]> {
    return this.pauses.resume(labels);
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
  return new TrialflowClient(
    new Trials(temporal.client, store, taskQueue),
    () => temporal.close(),
    dataDir.path,
  );
}
