/**
 * Every time limit of a trial comes from this file:
 *
 *   command timeout ≤ agent timeout < trial deadline < client backstop
 *
 * Times are epoch milliseconds, so that workflows and activities agree on them.
 */
import { InputError } from './errors';

export const DEFAULT_AGENT_TIMEOUT_SEC = 5400;
export const DEFAULT_BACKSTOP_SEC = 7200;
export const DEFAULT_HOST_GRACE_SEC = 300;
/** One week. Sums of such limits still fit Node's timers and Temporal's durations. */
export const MAX_SECONDS = 604_800;

/** Silence after which Temporal gives a phase to another worker. A host with many slots gets longer. */
export const HEARTBEAT_TIMEOUT_MS = 5000;
/** So a few may be late. */
export const HEARTBEATS_PER_TIMEOUT = 5;
/** Time for a phase's own work around the limit that it enforces: uploads, snapshots, retries. */
const PHASE_SLACK_MS = 600_000;
/** The limit of trialflow's own commands in a sandbox: most, and those that move a whole workspace or folder. */
export const HOUSEKEEPING_MS = { brief: 30_000, bulk: PHASE_SLACK_MS / 2 };

/** One that hangs must leave time to say so before the deadline. Given less than two seconds, it would not have hung. */
export const housekeepingTimeoutMs = (limitMs: number, timeLeftMs: number): number =>
  Math.min(limitMs, Math.max(timeLeftMs / 2, 2000));

/**
 * The time for work that no reward depends on, out of `leftMs`, when what follows may need `neededMs`.
 * Limits are often far above what is used, so a tenth is taken even where they leave nothing.
 */
export const optionalExportMs = (leftMs: number, neededMs: number): number =>
  Math.min(Math.max((leftMs - neededMs) / 2, leftMs / 10), 2 * HOUSEKEEPING_MS.brief);

/**
 * The time for a turn's snapshot. If the agent's own limit comes before its cutoff, it must stay so.
 * Otherwise all snapshots, which have taken `spentMs`, share a tenth of the time.
 */
export const turnSnapshotMs = (toCutoffMs: number, ownLeftMs: number, spentMs: number): number =>
  toCutoffMs > ownLeftMs ? (toCutoffMs - ownLeftMs) / 2 : toCutoffMs / 10 - spentMs;

export interface ServerTimeouts {
  /** `--agent-timeout`: the default and the ceiling. */
  agent_timeout_sec?: number;
  /** `AGENT_TRIAL_TIMEOUT`. Null for a batch, which may queue for as long as it takes. */
  backstop_sec: number | null;
  host_grace_sec: number;
}

export interface RequestTimeouts {
  agent_timeout_sec?: number;
  client_timeout_sec?: number;
}

export interface TaskTimeouts {
  build_sec: number;
  agent_sec?: number;
  verifier_sec: number;
  /** For a task with steps. The two limits above are then their sums. */
  steps?: { agent_sec: number; verifier_sec: number }[];
}

export function summed(build_sec: number, steps: NonNullable<TaskTimeouts['steps']>): TaskTimeouts {
  const total = (key: 'agent_sec' | 'verifier_sec'): number =>
    Math.min(
      steps.reduce((sum, step) => sum + step[key], 0),
      MAX_SECONDS,
    );
  return { build_sec, agent_sec: total('agent_sec'), verifier_sec: total('verifier_sec'), steps };
}

export interface TimeoutOverrides {
  multiplier?: number;
  build_multiplier?: number;
  verifier_sec?: number;
}

/** The multiplier stretches the task's limits, as in Harbor. Unlike there, it leaves `--agent-timeout` as it is. */
export function withOverrides(
  task: TaskTimeouts,
  { multiplier = 1, build_multiplier = multiplier, verifier_sec }: TimeoutOverrides = {},
): TaskTimeouts {
  const times = (seconds: number, factor: number): number => Math.min(seconds * factor, MAX_SECONDS);
  const build_sec = times(task.build_sec, build_multiplier);
  const steps = task.steps?.map((step) => ({
    agent_sec: times(step.agent_sec, multiplier),
    verifier_sec: times(verifier_sec ?? step.verifier_sec, multiplier),
  }));
  if (steps) return summed(build_sec, steps);
  return {
    build_sec,
    agent_sec: task.agent_sec && times(task.agent_sec, multiplier),
    verifier_sec: times(verifier_sec ?? task.verifier_sec, multiplier),
  };
}

export interface Deadlines {
  /** The agent's own time. Its clock stops while the trial is queued or its worker is down. */
  agent_ms: number;
  /** Each task step's part of it. Absent if the request or the server set the limit, which the steps then share. */
  step_agent_ms?: number[];
  /** The agent is stopped here whatever its clock says, so that its work can still be verified. */
  agent_cutoff_at: number;
  /** Every phase but cleanup has ended. */
  deadline_at: number;
  /** Time that cleanup has after the deadline. A sandbox ends itself when it is over. */
  cleanup_ms: number;
  /** Whether a client is waiting with a backstop. */
  has_backstop: boolean;
  host_grace_ms: number;
}

const clamp = (value: number, low: number, high: number): number => Math.min(Math.max(value, low), high);

/** Each heartbeat is a write to Temporal's database. This keeps a host of up to 120 slots to ten a second. */
export const heartbeatTimeoutMs = (slots: number): number => clamp(500 * slots, HEARTBEAT_TIMEOUT_MS, 60_000);

/** A phase that is short of time must still have time to resume. */
export const heartbeatTimeoutWithin = (phaseMs: number, hostMs: number): number =>
  clamp(Math.floor(phaseMs / 4), HEARTBEAT_TIMEOUT_MS, hostMs);

/** What is kept back from a backstop, in proportion so that short trials are possible too. */
function reserves(backstopSec: number): { verifySec: number; cleanupSec: number } {
  return { verifySec: clamp(backstopSec / 10, 2, 300), cleanupSec: clamp(backstopSec / 20, 4, 60) };
}

function askedAgentSec(request: RequestTimeouts, server?: ServerTimeouts): number | undefined {
  const asked = Math.min(request.agent_timeout_sec ?? Infinity, server?.agent_timeout_sec ?? Infinity);
  return asked === Infinity ? undefined : asked;
}

/** Refuses an agent timeout that leaves no time to verify and clean up before the client gives up. */
export function checkTimeouts(request: RequestTimeouts, server?: ServerTimeouts): void {
  const backstopSec = request.client_timeout_sec ?? server?.backstop_sec ?? null;
  if (backstopSec === null) return;
  const agentSec = askedAgentSec(request, server);
  const { verifySec, cleanupSec } = reserves(backstopSec);
  const reserveSec = verifySec + cleanupSec;
  if ((agentSec ?? 0) + reserveSec < backstopSec) return;

  const backstop =
    request.client_timeout_sec === undefined ? 'AGENT_TRIAL_TIMEOUT' : 'limits.client_timeout_sec';
  const agent = agentSec === request.agent_timeout_sec ? 'limits.agent_timeout_sec' : '--agent-timeout';
  const reserve = `the ${+reserveSec.toFixed(1)} s kept for verifying and cleanup`;
  throw new InputError(
    agentSec === undefined
      ? `${backstop} (${backstopSec} s) does not exceed ${reserve}. Raise it.`
      : `${backstop} (${backstopSec} s) must exceed ${agent} (${agentSec} s) plus ${reserve}, or the client ` +
          `gives up on a trial that is still running. Raise ${backstop}, or lower ${agent}.`,
  );
}

export interface DeadlineInput {
  request: RequestTimeouts;
  server: ServerTimeouts;
  submitted_at: number;
  /** Known once a host has admitted the trial. */
  admitted?: { at: number; task: TaskTimeouts; verifications: number };
}

/** The limits of a trial. A batch trial that is still queued has none: its times are Infinity. */
export function deadlines({ request, server, submitted_at, admitted }: DeadlineInput): Deadlines {
  const agent_ms =
    1000 * (askedAgentSec(request, server) ?? admitted?.task.agent_sec ?? DEFAULT_AGENT_TIMEOUT_SEC);
  const host_grace_ms = 1000 * server.host_grace_sec;
  const backstopSec = request.client_timeout_sec ?? server.backstop_sec;
  const { verifySec, cleanupSec } = reserves(backstopSec ?? Infinity);

  let deadline_at = Infinity;
  if (backstopSec !== null) {
    deadline_at = submitted_at + 1000 * (backstopSec - cleanupSec);
  } else if (admitted) {
    // Nobody is waiting, so every phase may take its worst case. The deadline only ends abandoned sandboxes.
    const { build_sec, verifier_sec, steps } = admitted.task;
    const settingUpMs = (steps?.length ?? 1) * (1000 * build_sec + PHASE_SLACK_MS);
    const verifyingMs = admitted.verifications * (1000 * verifier_sec + settingUpMs);
    deadline_at = admitted.at + 1000 * (build_sec + verifySec) + agent_ms + verifyingMs + host_grace_ms;
  }
  const ownSteps = askedAgentSec(request, server) === undefined ? admitted?.task.steps : undefined;
  return {
    agent_ms,
    ...(ownSteps && { step_agent_ms: ownSteps.map((step) => 1000 * step.agent_sec) }),
    agent_cutoff_at: deadline_at - 1000 * verifySec,
    deadline_at,
    cleanup_ms: 1000 * cleanupSec,
    has_backstop: backstopSec !== null,
    host_grace_ms,
  };
}

/** `queue` waits for a slot, `work` is any phase that produces the verdict, the rest is cleanup. */
export type Budget = 'queue' | 'work' | 'destroy' | 'release';

// The last quarter of the cleanup time is left for recording the result and answering the client.
const CLEANUP_SHARE = { destroy: 0.5, release: 0.75 };

/** How long a phase that starts at `now` may take, retries included. Zero or less: there is no time for it. */
export function phaseTimeoutMs(limits: Deadlines, budget: Budget, now: number): number {
  if (budget === 'queue') return limits.agent_cutoff_at - now;
  if (budget === 'work') return limits.deadline_at - now;
  const unhurried = limits.host_grace_ms + PHASE_SLACK_MS;
  const remaining = limits.deadline_at + CLEANUP_SHARE[budget] * limits.cleanup_ms - now;
  // After an outage that outlasted the backstop nobody is waiting, and cleaning up still matters.
  const clientIsWaiting = limits.has_backstop && now < limits.deadline_at + limits.cleanup_ms;
  return clientIsWaiting ? clamp(remaining, 1, unhurried) : unhurried;
}

/** Phases that any worker can run are retried until they succeed; this bounds one attempt. */
export const ATTEMPT_TIMEOUT_MS = PHASE_SLACK_MS;

/** The agent's time for one of the task's steps, after it spent `earlierMs` on those before. */
export const agentMsIn = (limits: Deadlines, taskStep: number, earlierMs = 0): number =>
  limits.step_agent_ms?.[taskStep] ?? limits.agent_ms - earlierMs;
