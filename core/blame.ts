/**
 * Decides between a score and a null, for everything that can go wrong once the policy has acted.
 *
 * The policy controls all that is in its sandbox, error texts included. So only evidence from outside the sandbox
 * can excuse it, and it is charged only for time that it really had. The activities gather the facts.
 */
import type { ErrorKind } from './errors';

/** trialflow's runner or housekeeping failed or hung in the policy's sandbox. */
export interface SandboxTrouble {
  seen: 'sandbox_trouble';
  hasActed: boolean;
  /** What was wrong with the host, as measured from outside. Empty if it was well. */
  host: string[];
  /** The limit of its own that the sandbox passed. */
  ownLimit?: string | undefined;
}

/** The verifier ran, once or more. */
export interface Verification {
  seen: 'verification';
  runs: [VerifierRun, ...VerifierRun[]];
  canary?: Canary | undefined;
  /** Whether the deadline leaves time for a canary or another run. */
  hasRoom: boolean;
  /** The runs share one sandbox, so each meets what the one before has left. */
  isReused?: boolean;
}

/** A later step of the task could not be set up on the policy's work. */
export interface FailedSetUp {
  seen: 'failed_set_up';
  host: string[];
  canary: Canary;
}

/** The agent's time ended. Its clock stands still while the sandbox, the endpoint or the worker is known to be down. */
export interface TimeUp {
  seen: 'time_up';
  /** The trial's deadline came before the agent's own limit. */
  isCutShort: boolean;
  /** Set if a call of the endpoint was under way. `slowestMs` is that of the trial's replies, and null without any. */
  unanswered?: { forMs: number; slowestMs: number | null; endpointAnswers: boolean } | undefined;
}

/** The endpoint refused a request, or the request had no room. */
export interface Refusal {
  seen: 'refusal';
  hasActed: boolean;
  /** What in this request's content is the cause, if anything is. */
  content: 'too_long' | 'over_budget' | 'malformed_call' | undefined;
}

/** A program has exited by itself. */
export interface ProgramExit extends Pick<SandboxTrouble, 'host'> {
  seen: 'program_exit';
  returncode: number;
  /** It left a call unanswered, and a pause, an outage or a worker's absence had held that call. */
  gaveUpWaiting: boolean;
  /** What else the record shows of its end. */
  note?: string | undefined;
}

export type Incident = ProgramExit | SandboxTrouble | Verification | FailedSetUp | TimeUp | Refusal;

export type RewardFile = 'reward.json' | 'reward.txt';

/** One of the verifier's files. Without a reward it is unreadable. */
export interface Reading {
  file: RewardFile;
  reward?: number | undefined;
}

export interface VerifierRun extends Pick<SandboxTrouble, 'host' | 'ownLimit'> {
  /** `broken`: the sandbox failed under it. `deadline`: the trial's deadline stopped it short of its own limit. */
  ended: 'exited' | 'timed_out' | 'deadline' | 'broken';
  allowedMs: number;
  readings: Reading[];
}

/** The same verifier in a new sandbox, `on` the task's solution or the untouched task. */
export type Canary =
  | { outcome: 'reported'; on: string; files: RewardFile[]; tookMs: number }
  | { outcome: 'failed'; on: string; why: string }
  | { outcome: 'no_room' };

/** `file` holds the verdict. Without one, and without a verifier still to run, the score is 0. */
export type Ruling =
  | { status: 'scored'; evidence?: string; file?: RewardFile }
  | { status: 'failed'; evidence: string; kind: ErrorKind };

/** More must be known first. */
export interface Question {
  status: 'ask';
  ask: 'canary' | 'verify_again';
}

/** A call is taken for hung, rather than slow, once it is silent for this long and far longer than any reply took. */
const HUNG = { afterMs: 120_000, timesSlowest: 10 };
/** Runs of the verifier on one work, those that the host disturbed included. */
const MAX_RUNS = 3;
/** A canary is slow if it needs more than this share of the time that the work had. Less, if the work was stopped early. */
const SLOW_SHARE = { timed_out: 1 / 2, deadline: 1 / 4 };

const WELL = 'The host was well, and nobody outside stopped or froze the sandbox.';

const scored = (evidence: string, file?: RewardFile): Ruling => ({
  status: 'scored',
  evidence,
  ...(file && { file }),
});
const failed = (kind: ErrorKind, evidence: string): Ruling => ({ status: 'failed', kind, evidence });
const unwell = (host: string[]): Ruling => failed('sandbox', `Seen from outside: ${host.join('; ')}.`);

export function blame(incident: Exclude<Incident, Verification>): Ruling;
export function blame(incident: Incident): Ruling | Question;
export function blame(incident: Incident): Ruling | Question {
  switch (incident.seen) {
    case 'sandbox_trouble':
      return forSandbox(incident);
    case 'verification':
      return forVerification(incident);
    case 'failed_set_up':
      return forSetUp(incident);
    case 'time_up':
      return forTime(incident);
    case 'program_exit':
      return forExit(incident);
    case 'refusal':
      return forRefusal(incident);
  }
}

function forSandbox({ hasActed, host, ownLimit }: Omit<SandboxTrouble, 'seen'>): Ruling {
  if (!hasActed)
    return host.length > 0
      ? unwell(host)
      : failed('task', 'The policy had not acted yet, and the host was well.');
  if (ownLimit !== undefined) return scored(`The sandbox passed its own limit on ${ownLimit}.`);
  return host.length > 0 ? unwell(host) : scored(WELL);
}

/** The file that holds a run's verdict. Code under test may have written one of two, so a canary must settle any doubt. */
function verdictIn({ ended, readings }: VerifierRun, canary: Canary | undefined): Reading | undefined {
  const own =
    canary?.outcome === 'reported' ? readings.filter(({ file }) => canary.files.includes(file)) : [];
  const isInDoubt = new Set(readings.map(({ reward }) => reward)).size > 1;
  const [first] = isInDoubt ? own : readings;
  return ended === 'exited' && first?.reward !== undefined ? first : undefined;
}

function forVerification({ runs, canary, hasRoom, isReused }: Verification): Ruling | Question {
  const last = runs.at(-1) ?? runs[0];
  const verdict = verdictIn(last, canary);
  const again: Question | undefined =
    hasRoom && runs.length < MAX_RUNS ? { status: 'ask', ask: 'verify_again' } : undefined;

  // A host in trouble can make tests fail, but not pass.
  if (!((verdict?.reward ?? 0) >= 1) && last.ownLimit === undefined) {
    if (last.host.length > 0) return again ?? unwell(last.host);
    // So can what a disturbed run has left behind.
    const earlier = runs.flatMap(({ host }) => host);
    if (isReused && earlier.length > 0) return unwell([...new Set(earlier)]);
  }
  if (verdict) {
    if (runs.length > 1) return scored(`The verifier reported when it was run again.`, verdict.file);
    if (canary?.outcome !== 'reported') return { status: 'scored', file: verdict.file };
    return scored(`On ${canary.on} this verifier writes ${canary.files.join(' and ')}.`, verdict.file);
  }
  if (!canary) return { status: 'ask', ask: 'canary' };
  if (last.ended === 'broken') {
    if (canary.outcome === 'failed') return failed('verifier', `It fails on ${canary.on} too: ${canary.why}`);
    return forSandbox({ hasActed: true, host: last.host, ownLimit: last.ownLimit });
  }

  const isQuick = (share: number): boolean =>
    canary.outcome === 'reported' && canary.tookMs <= share * last.allowedMs;
  const [first = last, second] = runs.filter(({ host }) => host.length === 0);
  if (first.ended === 'deadline' && !isQuick(SLOW_SHARE.deadline))
    return failed('deadline', "Raise the client's timeout, or queue fewer trials.");
  if (canary.outcome === 'no_room') {
    const [lowest] = last.readings.toSorted((a, b) => (a.reward ?? Infinity) - (b.reward ?? Infinity));
    const file = last.ended === 'exited' && lowest?.reward !== undefined ? lowest.file : undefined;
    return scored(`The deadline left no room for a canary. ${WELL}`, file);
  }
  if (again && !second && (last.ended === 'exited' || !isQuick(SLOW_SHARE.timed_out))) return again;
  return canary.outcome === 'reported'
    ? scored(
        `The same verifier reported on ${canary.on} in a new sandbox, after ${Math.ceil(canary.tookMs / 1000)} s.`,
      )
    : failed('verifier', `It gave none on ${canary.on} either: ${canary.why}`);
}

function forSetUp({ host, canary }: FailedSetUp): Ruling {
  if (host.length > 0) return unwell(host);
  if (canary.outcome === 'failed') return failed('task', `It fails on ${canary.on} too.`);
  return scored(canary.outcome === 'reported' ? `The step can be set up on ${canary.on}.` : WELL);
}

function forTime({ isCutShort, unanswered }: TimeUp): Ruling {
  if (isCutShort) return failed('deadline', "The trial's deadline came before the agent's own limit.");
  if (!unanswered) return scored('The sandbox was running for all the time that was charged.');
  const { forMs, slowestMs, endpointAnswers } = unanswered;
  const silent = `The endpoint was silent for the agent's last ${Math.ceil(forMs / 1000)} s`;
  if (slowestMs === null)
    return failed(
      'policy_server',
      'The endpoint did not answer once within the agent timeout. Check it, or raise the timeout.',
    );
  if (!endpointAnswers) return failed('policy_server', `${silent}, and answers nothing else either.`);
  return forMs > Math.max(HUNG.afterMs, HUNG.timesSlowest * slowestMs)
    ? failed('policy_server', `${silent}, far longer than any reply took.`)
    : scored('The endpoint was up, and was still generating.');
}

function forExit({ returncode, gaveUpWaiting, host, note }: ProgramExit): Ruling {
  if (gaveUpWaiting)
    return failed(
      'policy_server',
      "The program gave up on a model call that a pause or an outage was holding. Raise the program's own timeout.",
    );
  if (returncode === 0) return { status: 'scored', evidence: note };
  return host.length > 0
    ? unwell(host)
    : scored([`The program exited with ${returncode}.`, note ?? [], WELL].flat().join(' '));
}

function forRefusal({ hasActed, content }: Refusal): Ruling {
  if (content === undefined) return failed('policy_server', "Nothing in this request's content explains it.");
  if (!hasActed)
    return failed(
      'policy_server',
      "The first prompt does not fit the model's context or the request's token limits, so the policy had no chance.",
    );
  return scored(
    content === 'malformed_call'
      ? 'The endpoint refuses the malformed call that it sampled.'
      : 'The conversation had outgrown its room.',
  );
}
