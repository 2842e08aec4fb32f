/** The token is sent as a header and never kept in a cookie, so no other site can make the browser use it. */
const TOKEN = 'trialflow-token';
const PATIENCE_MS = 30_000;

/** `status` is 0 if the gateway did not answer. */
export class ApiError extends Error {
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(message);
  }
}

export const hasToken = (): boolean => sessionStorage.getItem(TOKEN) !== null;
export const logIn = (token: string): void => sessionStorage.setItem(TOKEN, token);

/** `path` is relative, so that the gateway may stand under a proxy's prefix. */
export async function api<T>(path: string, method = 'GET', body?: object): Promise<T> {
  const token = sessionStorage.getItem(TOKEN);
  const headers = {
    'content-type': 'application/json',
    ...(token !== null && { authorization: `Bearer ${token}` }),
  };
  let response: Response, answer: unknown;
  try {
    response = await fetch(path, {
      method,
      headers,
      body: JSON.stringify(body),
      signal: AbortSignal.timeout(PATIENCE_MS),
    });
    answer = await response.json();
  } catch {
    throw new ApiError(0, 'The gateway does not answer.');
  }
  if (response.ok) return answer as T;
  throw new ApiError(
    response.status,
    (answer as { error?: { message?: string } }).error?.message ?? response.statusText,
  );
}
