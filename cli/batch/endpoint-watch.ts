import { secondsSince } from '../../core/progress';
import { isFinal, type Trial } from '../../core/result';

/** An endpoint that has failed every call for this long will not recover by itself. */
const PATIENCE_SEC = 20;
/** This many trials that it has refused, with none served, say the same. */
const MAX_REFUSED = 8;
/** It says that it is loading or busy, so the trials get their whole `retry_sec`. */
const NOT_YET = /HTTP (429|503)/;

/** Tells when a run's endpoint has never once worked. */
export class EndpointWatch {
  private hasWorked = false;
  private refused = 0;

  /** Gives the endpoint's own words, once there is no point in going on. */
  see(trials: Trial[]): string | undefined {
    const isServed = (trial: Trial): boolean =>
      trial.turns > 0 || (!isFinal(trial) && trial.progress?.command !== undefined);
    this.hasWorked ||= trials.some(isServed);
    if (this.hasWorked) return undefined;
    for (const trial of trials.filter(isFinal))
      if (trial.error?.kind === 'policy_server' && ++this.refused >= MAX_REFUSED) return trial.error.message;
    const waiting = trials.flatMap((trial) => (isFinal(trial) ? [] : (trial.progress ?? [])));
    const hopeless = waiting.find(
      ({ doing, since, last_error }) =>
        doing === 'retrying' &&
        !NOT_YET.test(last_error ?? '') &&
        last_error?.startsWith('turn 0: ') &&
        secondsSince(since, Date.now()) > PATIENCE_SEC,
    );
    // A first reply may just be slow.
    return waiting.some(({ doing }) => doing === 'sampling')
      ? undefined
      : hopeless?.last_error?.slice('turn 0: '.length);
  }
}
