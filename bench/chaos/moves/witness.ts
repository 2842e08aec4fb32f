import type { Container, Deployment } from '../../support/deployment';
import type { Hit, Injector } from '../inject';
import type { Fault } from '../plan';
import { VERIFIER_MARK } from './task';

type Standing = Pick<Hit, 'storedTurn' | 'wasVerifying'>;

/** Notes how far these containers' trials have come. Call it just before a fault, and what it returns just after, with the trials that were hit. */
export async function witness(
  { docker }: Deployment,
  injector: Injector,
  containers: Container[],
): Promise<(fault: Fault, trials: string[], at?: number) => Hit[]> {
  const { api, load } = injector.parts;
  const standings = new Map<string, Standing>();
  await Promise.all(
    containers.map(async ({ id, trial }) => {
      const [storedTurn, isMarked] = await Promise.all([
        api.checkpoints(trial).then(
          ({ exact }) => exact.at(-1),
          () => undefined,
        ),
        docker
          .getContainer(id)
          .infoArchive({ path: VERIFIER_MARK })
          .then(
            () => true,
            () => false,
          ),
      ]);
      standings.set(trial, { storedTurn, wasVerifying: isMarked || standings.get(trial)?.wasVerifying });
    }),
  );
  return ({ kind }, trials, at = Date.now()) => {
    const hits = load.inFlight
      .filter(({ id }) => trials.includes(id))
      .map(({ id }): Hit => ({ trial: id, kind, at, ...standings.get(id) }));
    injector.hits.push(...hits);
    return hits;
  };
}
