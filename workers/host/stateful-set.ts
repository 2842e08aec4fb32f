/** Kubernetes sends the same SIGTERM to a pod that it replaces and to one that it scales away. The set's size tells which. */
import { hostname } from 'node:os';
import type { Logger } from 'pino';
import { z } from 'zod';
import { clip, InputError, messageOf } from '../../core/errors';
import { untilAborted } from '../../system/shared-work';
import { variable } from '../../system/variable';

const PATIENCE_MS = 5000;
/** The set or this pod's rights are gone, as after an uninstall, so there is nothing to wait for. */
const refusalSchema = z.object({ code: z.literal([401, 403, 404]) });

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
  return async () => {
    try {
      const scale = api.readNamespacedStatefulSetScale({ name, namespace });
      const { spec } = await untilAborted(scale, AbortSignal.timeout(PATIENCE_MS));
      return Number(ordinal) >= (spec?.replicas ?? 0);
    } catch (error) {
      log.warn(`Cannot read the size of the StatefulSet ${name}: ${clip(messageOf(error), 300)}`);
      // In doubt it works on, which can only delay an upgrade.
      return !refusalSchema.safeParse(error).success;
    }
  };
}
