/** Kubernetes sends the same SIGTERM to a pod that it replaces and to one that it scales away. The set's size tells which. */
import { hostname } from 'node:os';
import type { Logger } from 'pino';
import { z } from 'zod';
import { clip, InputError, messageOf } from '../../core/errors';
import { untilAborted } from '../../system/shared-work';
import { variable } from '../../system/variable';

const PATIENCE_MS = 5000;
/** The set or this pod's rights are gone, as after an uninstall. */
const refusalSchema = z.object({ code: z.literal([401, 403, 404]) });
/** An API server that has just started refuses too, and that must not end a drain. */
const REFUSED_MS = { atFirst: 3000, draining: 60_000 };

/** Gives a function that says whether this pod has no successor in the set. It never fails. */
export async function scaledAwayFrom(name: string, log: Logger): Promise<() => Promise<boolean>> {
  const ordinal = hostname().startsWith(`${name}-`)
    ? /^-(\d+)(\.|$)/.exec(hostname().slice(name.length))?.[1]
    : undefined;
  if (ordinal === undefined || variable('KUBERNETES_SERVICE_HOST') === undefined)
    throw new InputError(
      `${hostname()} is not a pod of the StatefulSet "${name}". Correct --stateful-set, or leave it out.`,
    );
  const { AppsV1Api, KubeConfig } = await import('@kubernetes/client-node');
  const config = new KubeConfig();
  config.loadFromCluster();
  const namespace = config.getContextObject(config.getCurrentContext())?.namespace ?? 'default';
  const api = config.makeApiClient(AppsV1Api);
  let [hasAnswered, complaint] = [false, ''];
  let refusedSince: number | undefined;
  return async () => {
    try {
      const scale = api.readNamespacedStatefulSetScale({ name, namespace });
      const { spec } = await untilAborted(scale, AbortSignal.timeout(PATIENCE_MS));
      [hasAnswered, complaint, refusedSince] = [true, '', undefined];
      return Number(ordinal) >= (spec?.replicas ?? 0);
    } catch (error) {
      const why = clip(messageOf(error), 200);
      if (why !== complaint)
        log.warn(`Cannot read the size of the StatefulSet ${name}: ${(complaint = why)}`);
      refusedSince = refusalSchema.safeParse(error).success ? (refusedSince ?? Date.now()) : undefined;
      // In doubt it works on, which can only delay an upgrade.
      return Date.now() - (refusedSince ?? Infinity) < REFUSED_MS[hasAnswered ? 'draining' : 'atFirst'];
    }
  };
}
