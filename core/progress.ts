import type { Progress } from './result';

/** What a trial is taken to be doing, where its phase says no more. */
export const doingIn = (phase: string): Progress['doing'] =>
  /^(create|restore|begin)/.test(phase) ? 'creating' : phase.startsWith('agent') ? 'command' : 'verifying';

/** Few commands or replies take longer. */
const STUCK_SEC = { retrying: 0, other: 300 };

export const secondsSince = (time: string, now: number): number =>
  Math.max((now - Date.parse(time)) / 1000, 0);

export const isStuck = ({ doing, since }: Progress, now: number): boolean =>
  secondsSince(since, now) >= STUCK_SEC[doing === 'retrying' ? doing : 'other'];
