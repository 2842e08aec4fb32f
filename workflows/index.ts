export { askHost } from './ask-host';
export { caller } from './caller';
export { group } from './group';
export { probe } from './probe';
export { trial } from './trial';
