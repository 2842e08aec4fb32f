import { sha256 } from '../../core/digest';

/** Of every 100 faults. Those that end a trial are rare, so that most trials have to survive the rest. */
export const SHARES = {
  docker: {
    'worker-kill': 4,
    'worker-freeze': 2,
    'worker-takeover': 1,
    'gateway-kill': 5,
    'gateway-freeze': 4,
    'server-kill': 2,
    'server-freeze': 3,
    'trial-cancel': 3,
    'trial-terminate': 2,
    'trial-remove-sandbox': 2,
    'policy-500': 18,
    'policy-429': 12,
    'policy-garbage': 10,
    'policy-abort': 10,
    'policy-slow': 19,
    'policy-hang': 3,
  },
  kubernetes: {
    'worker-delete': 5,
    'worker-force-delete': 5,
    'gateway-delete': 17,
    'api-restart': 6,
    'connections-drop': 33,
    'trial-evict': 7,
    'node-kill': 3,
    'helm-upgrade': 2,
    'trial-cancel': 2,
    'trial-terminate': 1,
    'policy-500': 7,
    'policy-slow': 12,
  },
  hosts: {
    'host-kill': 3,
    'host-freeze': 5,
    'host-reboot': 2,
    'host-wipe': 2,
    'host-vanish': 2,
    'sandbox-remove': 26,
    'sandbox-kill': 16,
    'drain-move': 4,
    'worker-kill': 2,
    'gateway-kill': 3,
    'server-kill': 1,
    'trial-cancel': 2,
    'policy-500': 12,
    'policy-abort': 8,
    'policy-slow': 12,
  },
};

/** Where a run takes place. */
export type On = keyof typeof SHARES;
export type Kind = { [on in On]: keyof (typeof SHARES)[on] }[On];
export type Shares = Partial<Record<Kind, number>>;

/** The shares of the kinds that start with one of `prefixes`. */
export function sharesOf(on: On, prefixes = ['']): Shares {
  const kinds = Object.keys(SHARES[on]);
  const unknown = prefixes.find((prefix) => !kinds.some((kind) => kind.startsWith(prefix)));
  if (unknown !== undefined)
    throw new Error(`"${unknown}" is not one of these kinds, or the start of one: ${kinds.join(', ')}.`);
  return Object.fromEntries(
    Object.entries(SHARES[on]).filter(([kind]) => prefixes.some((prefix) => kind.startsWith(prefix))),
  );
}

/** Faults on one target come one after another. Those on different targets overlap. */
export const targetOf = (kind: Kind): string => kind.slice(0, kind.indexOf('-'));

export const takesSandbox = (kind?: Kind): boolean =>
  kind === 'trial-remove-sandbox' || kind === 'trial-evict';

const MAX_REST_MS: Record<string, number> = {
  worker: 8000,
  host: 2000,
  server: 8000,
  gateway: 3000,
  api: 20_000,
  // A program's upload takes seconds, and starts again after each drop.
  connections: 12_000,
  node: 40_000,
  helm: 20_000,
};

export interface Fault {
  kind: Kind;
  /** From the start of the faults. It comes later if its target is still busy with another. */
  atMs: number;
  /** In [0, 1): how long it lasts, or which trial it hits. */
  roll: number;
  /** How long its target is then left alone. Without that, a slow machine would fall behind and never let a trial move. */
  restMs: number;
}

/** A number in [0, 1) that depends only on its arguments, and so not on the order in which things happen. */
export const roll = (...keys: (string | number)[]): number =>
  parseInt(sha256(keys.join('/')).slice(0, 12), 16) / 2 ** 48;

/** Deals the kinds in their shares, so that a short run has the mix of a long one, and shuffles them. */
export function planFaults(seed: number, count: number, shares: Shares, gapMs: number): Fault[] {
  const deck = (Object.entries(shares) as [Kind, number][])
    .flatMap(([kind, share]) => Array.from({ length: count }, (_, n) => ({ kind, due: (n + 0.5) / share })))
    .sort((a, b) => a.due - b.due)
    .slice(0, count)
    .map(({ kind }, index) => ({ kind, order: roll(seed, 'order', index) }))
    .sort((a, b) => a.order - b.order);
  return deck.map(({ kind }, index) => ({
    kind,
    atMs: index === 0 ? 0 : gapMs * (index - roll(seed, 'time', index)),
    roll: roll(seed, 'fault', index),
    restMs: (MAX_REST_MS[targetOf(kind)] ?? 0) * roll(seed, 'rest', index),
  }));
}
