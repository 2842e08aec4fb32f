/** Puts each service that has a way out behind a gate, which takes its place on the project's networks. */
import { CAPABILITIES, gateCommand } from '../gate/gate';
import { LABEL } from '../labels';
import type { Service } from './model';

export interface GateKit {
  image: string;
  resolvers: string[];
}

/** The engine takes these only from the container that owns the network. */
const OWNERS_KEYS =
  'networks container_name hostname domainname mac_address expose dns dns_opt dns_search extra_hosts'.split(
    ' ',
  );

const gateOf = (service: string): string => `${service}-trialflow-gate`;

/** The key of a service that would let it change the rules, or that one gate cannot serve. */
export function defeatsGate({ privileged, cap_add, scale, deploy }: Service): string | undefined {
  if (privileged) return 'privileged';
  if (cap_add.some((name) => /^(CAP_)?(ALL|NET_ADMIN|NET_RAW|SYS_ADMIN|SYS_MODULE)$/i.test(name)))
    return 'cap_add';
  return (scale ?? deploy?.replicas ?? 1) > 1 ? 'scale' : undefined;
}

export function putBehindGates(
  services: Record<string, Service>,
  names: string[],
  { image, resolvers }: GateKit,
  expiresAt: number,
): void {
  for (const service of Object.values(services)) {
    // Also those that share another service's network.
    service.cap_drop = [...new Set([...service.cap_drop, ...CAPABILITIES.dropped])];
    service.links = service.links.map((link) => {
      const [target = '', alias = target] = link.split(':');
      return names.includes(target) ? `${gateOf(target)}:${alias}` : link;
    });
  }
  for (const [name, service] of Object.entries(services).filter(([each]) => names.includes(each))) {
    const { networks = {}, dns = resolvers, links } = service;
    for (const [network, joined] of Object.entries(networks))
      networks[network] = { ...joined, aliases: [...(joined?.aliases ?? []), name] };
    const moved = Object.fromEntries(OWNERS_KEYS.map((key) => [key, service[key]]));
    for (const key of OWNERS_KEYS) service[key] = undefined;
    Object.assign(service, { links: [], network_mode: `service:${gateOf(name)}` });
    services[gateOf(name)] = {
      ...moved,
      ...{ environment: {}, volumes: [], volumes_from: [], security_opt: [], cap_drop: [] },
      image,
      pull_policy: 'never',
      command: gateCommand(expiresAt, true, dns),
      cap_add: CAPABILITIES.gate,
      networks,
      dns,
      links,
      labels: { [LABEL.gate]: 'true' },
    };
  }
}
