import type { FastifyRequest } from 'fastify';
import { timingSafeEqual } from 'node:crypto';
import { BlockList, isIP } from 'node:net';
import { sha256 } from '../core/digest';
import { InputError } from '../core/errors';
import { HttpError } from './http';

export interface Access {
  /** Any one of them admits a request. Empty: none is needed. */
  secrets: string[];
  /** As on Harbor's server, its admin secret alone does not guard `/run`. */
  runIsOpen: boolean;
  onLoopback: boolean;
}

const LOOPBACK = new BlockList();
LOOPBACK.addSubnet('127.0.0.0', 8);
LOOPBACK.addAddress('::1', 'ipv6');

function isLoopback(host: string): boolean {
  const address = host.replace(/^\[|\]$/g, '');
  return (
    address.toLowerCase() === 'localhost' ||
    (isIP(address) !== 0 && LOOPBACK.check(address, isIP(address) === 6 ? 'ipv6' : 'ipv4'))
  );
}

export function accessFor(
  host: string,
  {
    token,
    adminSecret,
    allowUnauthenticated,
  }: { token?: string; adminSecret?: string; allowUnauthenticated: boolean },
): Access {
  const secrets = [token, adminSecret].filter((secret) => secret !== undefined);
  const onLoopback = isLoopback(host);
  const mayBeOpen = onLoopback || allowUnauthenticated;
  if (!mayBeOpen && secrets.length === 0)
    throw new InputError(
      `On ${host}, whoever reaches the port could run commands in sandboxes. Set TRIALFLOW_TOKEN, which miles can carry in its URL ` +
        '(http://miles:TOKEN@host:port), or pass --allow-unauthenticated on a network that you trust.',
    );
  return { secrets, runIsOpen: mayBeOpen && token === undefined, onLoopback };
}

/** A bearer token, or the password of Basic authentication. */
function presented(header = ''): string | undefined {
  const [, scheme = '', value = ''] = /^(\w+) +(.*)$/.exec(header) ?? [];
  if (scheme.toLowerCase() === 'bearer') return value;
  if (scheme.toLowerCase() !== 'basic') return undefined;
  const pair = Buffer.from(value, 'base64').toString();
  return pair.slice(pair.indexOf(':') + 1);
}

const same = (a: string, b: string): boolean =>
  timingSafeEqual(Buffer.from(sha256(a)), Buffer.from(sha256(b)));

/** Throws unless the request may go on. It runs before the body is read. */
export function authorize({ secrets, runIsOpen, onLoopback }: Access, request: FastifyRequest): void {
  const route = request.routeOptions.url;
  // The dashboard's page holds no data. Its script asks for the token.
  if (['/health', '/livez', '/ui', '/ui/'].includes(route ?? '')) return;
  // Anthropic's clients have a header of their own.
  const given = presented(request.headers.authorization) ?? request.headers['x-api-key']?.toString();
  if (given !== undefined && secrets.some((secret) => same(secret, given))) return;
  if (secrets.length > 0 && !(route === '/run' && runIsOpen))
    throw new HttpError(
      401,
      'This server needs its token (TRIALFLOW_TOKEN), as a bearer token or as a Basic password.',
    );

  // With no token, being on this machine is the credential, and the user's browser is on this machine too.
  const { origin, 'sec-fetch-site': site = 'none' } = request.headers;
  // Whoever owns a name can point it at this server, so only a page from an address is surely our own.
  const isOwn = isLoopback(request.hostname) || isIP(request.hostname.replace(/^\[|\]$/g, '')) !== 0;
  const isDashboard =
    isOwn && ['none', 'same-origin'].includes(site) && [undefined, `http://${request.host}`].includes(origin);
  if (!isDashboard && (origin !== undefined || site !== 'none'))
    throw new HttpError(403, 'Web pages may not use this server.');
  // A page can also point its own host name at loopback.
  if (onLoopback && !isLoopback(request.hostname))
    throw new HttpError(
      403,
      `Without a token this server answers only to loopback names, not to "${request.hostname}". Set TRIALFLOW_TOKEN.`,
    );
}
