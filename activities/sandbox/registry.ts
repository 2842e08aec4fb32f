/** Whose fault it is when an image cannot be pulled or built, in the words of Docker, BuildKit, Podman, skopeo and Apptainer. */
import { setTimeout as sleep } from 'node:timers/promises';
import { BuildError } from './sandbox';
import { namesHostFault } from './start-failure';

/** A phase's own retries repeat these, so an outage is waited out for about two minutes. */
const BACKOFF_MS = [1000, 2000, 4000, 8000];

const anyOf = (...patterns: RegExp[]): RegExp =>
  new RegExp(patterns.map(({ source }) => source).join('|'), 'i');

// The text holds names of images and files too, so a bare "503" or "timeout" would not do.
const OUTAGE = anyOf(
  /toomanyrequests:|too many requests|rate limit/,
  /(status|status code|statuscode|http|registry|server):? (408|429|5\d\d)\b/,
  /\b5\d\d (internal server error|bad gateway|service unavailable|gateway time-?out)/,
  /\b(dial|read|write|proxyconnect) (tcp|udp)|no such host|connection (refused|reset)/,
  /i\/o timeout|handshake timeout|timeout exceeded|deadline exceeded|stream error:|: (unexpected )?EOF\b|^unexpected EOF/,
);
const NO_LOGIN = anyOf(
  /no basic auth credentials|(error )?getting (username and password|credentials)/,
  /token has expired|unauthenticated request|(incorrect|invalid) username/,
);
/** What Docker Hub and GitHub say both of a private image and of a mistyped name. */
const PRIVATE_OR_ABSENT =
  /access denied|access to the resource is denied|\bdenied:|: denied$|403 forbidden/im;
const UNAUTHORIZED = /\bunauthorized: |401 unauthorized|authentication required|: unauthorized$/im;
const DISTRUSTED = /x509: |HTTP response to HTTPS client/;
const ABSENT = /not found|(manifest|name)[ _]unknown|unknown: |invalid|no match|must be lowercase|on PATH/i;

const LOG_IN = 'run "docker login" for that registry as the user of the worker';

/** The registry is down or rate-limited. */
class OutageError extends Error {}

export interface ImageFailure {
  /** The program's own last word. It holds nothing that a build's step printed. */
  verdict: string;
  /** The end of what a build printed. */
  log?: string;
}

function errorOf(message: string, { verdict }: ImageFailure, remedy: string): Error | undefined {
  if (namesHostFault(verdict) || DISTRUSTED.test(verdict)) return new Error(message);
  if (OUTAGE.test(verdict))
    return new OutageError(`${message}\nThe registry is unreachable, down or rate-limited.`);
  const isAmbiguous = PRIVATE_OR_ABSENT.test(verdict);
  if (NO_LOGIN.test(verdict) || (UNAUTHORIZED.test(verdict) && !isAmbiguous))
    return new BuildError(
      `${message}\nThis host has no credentials that the registry accepts: ${LOG_IN}.${remedy}`,
      'sandbox',
    );
  if (isAmbiguous)
    return new BuildError(`${message}\nCheck the image's name. If it is private, ${LOG_IN}.${remedy}`);
  return undefined;
}

/** `remedy` is another way to get the image. An error that is no BuildError is worth a retry. */
export function pullError(image: string, failure: ImageFailure, remedy = ''): Error {
  const message = `Cannot pull ${image}: ${failure.verdict}`;
  return (
    errorOf(message, failure, remedy) ??
    (ABSENT.test(failure.verdict)
      ? new BuildError(`${message}\nCheck the image's name.${remedy}`)
      : new Error(message))
  );
}

/** Whatever the registry says, the task is not to blame. */
export function pushError(image: string, failure: ImageFailure): Error {
  const message = `Cannot push ${image}: ${failure.verdict}`;
  const error = errorOf(message, failure, '');
  return error && !(error instanceof BuildError)
    ? error
    : new BuildError(`${message}\nCheck --image-registry, and ${LOG_IN}.`, 'sandbox');
}

const STEP_FAILED = /(exit code:|non-zero code:|exit status) \d+\W*$/;

export function buildError(dockerfile: string, failure: ImageFailure, remedy = ''): Error {
  const { verdict, log = '' } = failure;
  const message = `Cannot build ${dockerfile}: ${verdict}\n${log}`.trim();
  // Such a verdict quotes the step, which may say anything. A build has no limit of its own on disk.
  if (STEP_FAILED.test(verdict))
    return /no space left on device/i.test(log) ? new Error(message) : new BuildError(message);
  return errorOf(message, failure, remedy) ?? new BuildError(message);
}

/** Tries again while the registry is down. The waits differ, so that a fleet does not come back at once. */
export async function outlastingOutages<T>(fetch: () => Promise<T>, signal: AbortSignal): Promise<T> {
  for (const delayMs of BACKOFF_MS) {
    try {
      return await fetch();
    } catch (error) {
      if (!(error instanceof OutageError)) throw error;
      await sleep(delayMs * (0.75 + Math.random() / 2), undefined, { signal });
    }
  }
  return fetch();
}
