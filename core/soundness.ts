import type { TrialResult } from './result';

type Outcome = Pick<TrialResult, 'status' | 'reward' | 'rewards' | 'error'>;

const verdictOf = ({ rewards }: Outcome): string =>
  JSON.stringify(Object.fromEntries(Object.entries(rewards ?? {}).sort(([a], [b]) => (a < b ? -1 : 1))));

function flawsOf(who: string, outcomes: Outcome[], isRight: (reward: number) => boolean): string[] {
  const scored = outcomes.filter(({ status }) => status === 'scored');
  const verdicts = [...new Set(scored.map(verdictOf))];
  return [
    ...outcomes.flatMap(({ reward, error, status }) =>
      reward === null
        ? `${who} got no reward: ${error?.message ?? status}`
        : isRight(reward)
          ? []
          : `${who} scored ${reward}`,
    ),
    ...(verdicts.length > 1 ? [`the verdicts on ${who} differ: ${verdicts.join(', ')}`] : []),
  ];
}

/** Why a task cannot be trained on, from repeated trials of its own solution and of an agent that does nothing. */
export function flaws(oracle: Outcome[], idle: Outcome[]): string[] {
  return [
    ...new Set([
      ...flawsOf('the oracle', oracle, (reward) => reward === 1),
      ...flawsOf('an idle agent', idle, (reward) => reward < 1),
    ]),
  ];
}

/** Tells the trials of the task at `index` of a check from the others, by their agent. */
export const checkLabels = (index: number, agent: string): { check: string } => ({
  check: `${index}-${agent}`,
});

export const isOfCheck = ({ labels }: TrialResult): boolean => /^\d+-(oracle|nop)$/.test(labels.check ?? '');
