import type { Trial } from '../../core/result';
import { causeOf, passes, type Scored } from '../../core/scoreboard';

export const whole = (value: number): string => value.toLocaleString('en');
export const compact = (value: number): string =>
  value.toLocaleString('en', { notation: 'compact', maximumSignificantDigits: 3 });
export const counted = (count: number, noun: string): string =>
  `${whole(count)} ${noun}${count === 1 ? '' : 's'}`;
export const decimal = (value: number | null): string =>
  value === null ? '–' : String(Math.round(value * 1000) / 1000);
export const signed = (value: number | null): string => ((value ?? 0) > 0 ? '+' : '') + decimal(value);
export const percent = (share: number): string =>
  `${(100 * share).toFixed(share === 0 || share === 1 ? 0 : 1)}%`;

export function duration(seconds: number): string {
  if (seconds < 0.9995) return `${Math.round(1000 * seconds)} ms`;
  if (seconds < 100) return `${seconds.toFixed(1)} s`;
  if (seconds >= 172_800) return `${(seconds / 86_400).toFixed(1)} d`;
  return seconds < 6000 ? `${(seconds / 60).toFixed(1)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** The class that colours a trial. */
export function toneOf({ status, reward }: Pick<Trial, 'status' | 'reward'>): string {
  if (reward === null) return status;
  return passes(reward) ? 'pass' : reward > 0 ? 'partial' : 'miss';
}

export const outcomeOf = ({ status, reward }: { status: string; reward: number | null }): string =>
  reward === null ? status : `reward ${decimal(reward)}`;

export const verdictOf = (trial: Scored): string => `${outcomeOf(trial)}, ${causeOf(trial)}`;
