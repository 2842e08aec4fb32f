/** All that the reader has chosen is in the address, so a view can be linked to and Back undoes a click. */
const DEFAULTS = {
  search: '',
  view: 'tasks',
  cause: '',
  show: '',
  sort: '',
  trial: '',
  run: '',
  page: 'overview',
  filter: '',
  by: '',
  group: '',
};

export type State = typeof DEFAULTS;

export function readState(): State {
  return { ...DEFAULTS, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) };
}

export function addressOf(state: State): string {
  const chosen = Object.entries(state).filter(([key, value]) => value !== DEFAULTS[key as keyof State]);
  return `#${new URLSearchParams(chosen).toString()}`;
}

/** `replace` is for changes that come too often to be worth a step in the history. */
export function go(change: Partial<State>, how: 'push' | 'replace' = 'push'): void {
  history[how === 'push' ? 'pushState' : 'replaceState'](null, '', addressOf({ ...readState(), ...change }));
  dispatchEvent(new HashChangeEvent('hashchange'));
}
