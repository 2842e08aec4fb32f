/** The invariants of one trial, judged from the policy's log, the sandbox's ledger and the gateway's answers. */
import { isDeepStrictEqual } from 'node:util';
import type { TrialResult } from '../../core/result';
import type { Message } from '../../core/trajectory';
import type { Takeover } from './inject';
import type { Observed } from './load';
import { takesSandbox, type On } from './plan';
import type { Call } from './policy';
import { marksIn, withoutSamples } from './task';

/** Each must stay at 0. */
export const VIOLATIONS = {
  trials_lost: 'Trials lost',
  commands_run_twice: 'Commands run twice',
  turns_sampled_twice: 'Turns sampled twice',
  sandboxes_leaked: 'Sandboxes leaked',
  slots_leaked: 'Slots leaked',
  wrong_rewards: 'Wrong rewards or credit',
  wrong_messages: "Conversations unlike an undisturbed trial's",
  wrong_tokens: 'Tokens unlike those that the engine saw',
  wrong_checkpoints: 'Checkpoints wrongly called exact, or passed over',
  second_tries: 'Finished agents that were sampled again',
  unfenced_calls: 'Model calls from a host that the trial had left',
  results_changed: 'Final results that changed',
  calls_after_result: 'Model calls after a final result',
  cancels_ignored: 'Cancels ignored',
  process_failures: 'Processes that exited by themselves, or got stuck',
};

/** What no design can prevent. */
export const COUNTED_APART = {
  lost_with_sandbox: 'Trials that failed because the harness removed their sandbox or killed its node',
  replies_in_flight:
    'Replies that were in flight when their worker died or was replaced, and were sampled again',
  calls_in_flight: 'Calls that a frozen worker had begun and sent on waking, whose replies went unused',
  lost_inexact: 'Trials that could not move, because their agent had ended with a process running',
  lost_to_max_moves: 'Trials that could not move, because of max_moves',
  lost_to_max_dropped_turns: 'Trials that could not move, because of max_dropped_turns',
};

/** Those that only trials with checkpoints are checked for, and those that only the others are. */
const ONLY_MOVING = /^(wrong_(tokens|checkpoints)|second_tries|unfenced_calls|lost_(inexact|to_.*))$/;
const ONLY_STAYING = /^(lost_with_sandbox|replies_in_flight)$/;

/** A check that was not made must not be reported as 0. */
export const checksOn = (on: On, checks: object): string[] =>
  Object.keys(checks).filter((name) => !(on === 'hosts' ? ONLY_STAYING : ONLY_MOVING).test(name));

export interface Finding {
  what: keyof typeof VIOLATIONS | keyof typeof COUNTED_APART;
  trial?: string;
  detail: string;
}

/** How long after waking a worker may still send what it had begun. */
const WAKING_MS = 2000;
/** The harness notes a call when it reads it, which on a busy machine is after it was sent. */
export const READING_MS = 1000;

const areAlike = (a: Message[] = [], b: Message[] = []): boolean =>
  isDeepStrictEqual(withoutSamples(a), withoutSamples(b));

export const ledgersIn = (messages: Message[]): ReturnType<typeof marksIn>[] =>
  messages.filter(({ role }) => role === 'tool').map(({ content }) => marksIn(String(content)));

function checkOutcome(
  { hit, onKilledNode, mustAbort, result, refusal, messages }: Observed,
  reference: Observed,
): Finding[] {
  if (!result || refusal !== undefined)
    return [{ what: 'trials_lost', detail: refusal ?? 'no final result' }];
  const { status, error } = result;
  if (status !== 'scored' && result.reward !== null)
    return [{ what: 'wrong_rewards', detail: `it is ${status}, with a reward of ${result.reward}` }];
  if (mustAbort && status !== 'aborted') return [{ what: 'cancels_ignored', detail: `it is ${status}` }];
  if (status === 'aborted' && (hit === 'trial-cancel' || hit === 'trial-terminate')) return [];
  if (status !== 'scored') {
    const expected = (takesSandbox(hit) || onKilledNode) && error?.kind === 'sandbox';
    return [
      { what: expected ? 'lost_with_sandbox' : 'trials_lost', detail: JSON.stringify(error ?? status) },
    ];
  }

  const verdict = (of?: TrialResult): unknown[] => [
    of?.reward,
    of?.stop_reason,
    of?.turns,
    of?.usage,
    of?.credit,
    of?.program,
  ];
  const findings: Finding[] = [];
  if (!isDeepStrictEqual(verdict(result), verdict(reference.result)))
    findings.push({
      what: 'wrong_rewards',
      detail: JSON.stringify([...verdict(result), result.stop_detail]),
    });
  if (!areAlike(messages, reference.messages))
    findings.push({ what: 'wrong_messages', detail: 'in its trajectory' });
  return findings;
}

/** Later turns print the ledger, so this also covers trials that never reach the verifier. */
export function checkCommands({ result }: Observed, histories: Message[][]): Finding[] {
  const printed = histories
    .flatMap(ledgersIn)
    .map((ledger) => ledger.length - new Set(ledger.map(({ turn }) => turn)).size);
  const repeats = Math.max(result?.rewards?.repeats ?? 0, ...printed);
  return Array.from({ length: repeats }, () => ({ what: 'commands_run_twice', detail: 'says the ledger' }));
}

function checkCalls(
  trial: Observed,
  calls: Call[],
  histories: Message[][],
  takeovers: Takeover[],
): Finding[] {
  const actedOn = new Set(marksIn(JSON.stringify(histories)).map(({ sample }) => sample));
  const isUsed = ({ sample }: Call): boolean => sample !== undefined && actedOn.has(sample);
  const finalAt = trial.result
    ? Math.min(trial.resultAt ?? Infinity, Date.parse(trial.result.finished_at) + READING_MS)
    : Infinity;

  return calls.flatMap((call, index): Finding[] => {
    const earlier = calls.slice(0, index);
    const detail = `turn ${call.turn}, by ${call.worker} at ${new Date(call.at).toISOString()}`;
    const takeover = takeovers.find(({ worker }) => worker === call.worker);
    const wokeAt = takeover?.wokeAt ?? Infinity;
    const wasBegun =
      call.at >= wokeAt &&
      call.at < wokeAt + WAKING_MS &&
      !isUsed(call) &&
      !earlier.some(({ worker, at }) => worker === call.worker && at >= wokeAt);

    if (call.at > finalAt) return [{ what: wasBegun ? 'calls_in_flight' : 'calls_after_result', detail }];
    if (earlier.some((other) => other.turn > call.turn || (other.turn === call.turn && isUsed(other))))
      return [{ what: wasBegun ? 'calls_in_flight' : 'turns_sampled_twice', detail }];
    const previous = earlier.findLast(({ turn }) => turn === call.turn);
    if (previous?.sample === undefined) return [];
    // A worker that was neither killed nor replaced has no reason to drop a reply.
    const interrupted = previous.worker !== call.worker || (previous.at < wokeAt && call.at >= wokeAt);
    return [{ what: interrupted ? 'replies_in_flight' : 'turns_sampled_twice', detail }];
  });
}

/** `reference` is a trial of the same variant that ran before the first fault. */
export function checkTrial(
  trial: Observed,
  reference: Observed,
  calls: Call[],
  takeovers: Takeover[],
): Finding[] {
  const histories = [...calls.map(({ messages }) => messages), trial.messages ?? []];
  const odd = calls.find(
    ({ messages }) => !areAlike(messages, reference.messages?.slice(0, messages.length)),
  );
  const findings: Finding[] = [
    ...checkOutcome(trial, reference),
    ...checkCommands(trial, histories),
    ...checkCalls(trial, calls, histories, takeovers),
  ];
  if (odd && !findings.some(({ what }) => what === 'wrong_messages'))
    findings.push({
      what: 'wrong_messages',
      detail: `turn ${odd.turn} was shown ${JSON.stringify(odd.messages.at(-1))}`,
    });
  return findings.map((finding) => ({ ...finding, trial: trial.id }));
}
